#include "dtrain/launcher/options/attachment.hpp"

#include <unistd.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/resources.hpp"

namespace dtrain::options::attachment {

DTRAIN_JSON(Order, action, signal, id, stacks, profile_seconds)
DTRAIN_JSON(LaunchRequest, folder, python, variables, words, cpus)
DTRAIN_JSON(AttemptScores, attempt, scores)

namespace {

/// A LaunchRequest is its size in this many digits and then CBOR, which unlike JSON carries any bytes.
constexpr size_t kSizeDigits = 10;

LaunchRequest read_brief() try {
  const auto size = parse_number<size_t>(read_all(STDIN_FILENO, kSizeDigits).value_or(""));
  return nlohmann::json::from_cbor(read_all(STDIN_FILENO, size.value_or(0)).value_or(""))
      .get<LaunchRequest>();
} catch (const nlohmann::json::exception&) {
  throw UsageError(
      "--attached is for `dtrain launch --hosts`, which passes it to the launchers that it starts");
}

}  // namespace

std::string encode(const LaunchRequest& launch_request) {
  std::string bytes;
  nlohmann::json::to_cbor(launch_request, bytes);
  return fmt::format("{:0{}}{}", bytes.size(), kSizeDigits, bytes);
}

std::string encode(const Order& order) { return to_json_line(std::variant<Order>(order)); }

std::string encode(const AttemptScores& scores) { return to_json_line(std::variant<AttemptScores>(scores)); }

std::vector<std::string> apply_launch_request() {
  LaunchRequest launch_request = read_brief();
  if (::chdir(launch_request.folder.c_str()) != 0) {
    throw UsageError("cannot enter {} on {}: {}. Every host needs the folder.", launch_request.folder,
                     os::host_name(), error_text());
  }
  launch_request.variables["PWD"] = launch_request.folder;
  if (::access(launch_request.python.c_str(), X_OK) == 0) {
    launch_request.variables.try_emplace("PYTHON_EXEC", launch_request.python);
  }
  for (const auto& [name, value] : launch_request.variables) {
    ::setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }
  if (!launch_request.cpus.empty()) os::bind_to_cpus(launch_request.cpus);
  return launch_request.words;
}

std::optional<Order> decode_order(std::string_view line) {
  const auto order = from_json_line<std::variant<Order>>(line);
  return order ? std::optional(std::get<Order>(*order)) : std::nullopt;
}

std::optional<AttemptScores> decode_scores(std::string_view line) {
  const auto scores = from_json_line<std::variant<AttemptScores>>(line);
  return scores ? std::optional(std::get<AttemptScores>(*scores)) : std::nullopt;
}

}  // namespace dtrain::options::attachment
