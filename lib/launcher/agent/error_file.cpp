#include "error_file.hpp"

#include <fcntl.h>

#include <ctime>

#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/unique_fd.hpp"

namespace dtrain::agent {

std::optional<channel::Exception> read_error_file(const std::filesystem::path& file) try {
  constexpr size_t kMostBytes = 1 << 20;
  const auto whole = parse_json(read_file(file, kMostBytes).value_or(""));
  const auto& message = whole.at("message");
  if (message.is_string()) return channel::Exception{.message = message};
  return channel::Exception{
      .message = message.at("message"),
      .traceback = message.value(nlohmann::json::json_pointer("/extraInfo/py_callstack"), "")};
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

bool write_error_file(const std::filesystem::path& file, const channel::Exception& exception,
                      std::optional<int> exit_code) {
  nlohmann::json message{
      {"message", exception.message},
      {"extraInfo",
       {{"py_callstack", exception.traceback}, {"timestamp", std::to_string(std::time(nullptr))}}}};
  if (exit_code) message["errorCode"] = *exit_code;
  const UniqueFd output(::creat(file.c_str(), 0666));
  return output && write_all(output.get(), dump_json(nlohmann::json{{"message", message}}));
}

}  // namespace dtrain::agent
