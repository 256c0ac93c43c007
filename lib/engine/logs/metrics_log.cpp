#include "dtrain/engine/logs/metrics_log.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "tensorboard.hpp"

namespace dtrain::engine {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kFileName = "metrics.jsonl";

std::string line_of(const Row& row) { return dump_json(Json(row)) + '\n'; }

std::optional<Row> row_on(std::string_view line) try {
  return parse_json<Json>(line).get<Row>();
} catch (const Json::exception&) {
  return std::nullopt;
}

/// Drops lines from the end until the last is whole, and older than `row`.
void cut_back(std::string& log, const Row& row) {
  while (!log.empty()) {
    const size_t start = log.size() > 1 ? log.rfind('\n', log.size() - 2) + 1 : 0;
    const auto last = row_on(std::string_view(log).substr(start));
    if (log.back() == '\n' && last && last->comes_before(row)) return;
    log.resize(start);
  }
}

}  // namespace

MetricsLog::MetricsLog(const OutputFolder& folder, const std::vector<Row>& latest, bool tensorboard)
    : folder_(folder) {
  const auto found = read_file(folder.path() / kFileName);
  if (!found && errno != ENOENT) {
    throw Error("cannot read {}: {}", (folder.path() / kFileName).native(), error_text());
  }
  const Row first = latest.empty() ? Row() : latest.front();
  std::string log = found.value_or("");
  cut_back(log, first);
  for (const Row& row : latest) log += line_of(row);
  // A new file, so that an earlier attempt's worker that still has the old one open writes into nothing.
  lines_ = folder.write(kFileName, log, Survives::kProcessDeath);
  if (!tensorboard) return;

  // TensorBoard forgets whole steps, and an evaluation's step may have a row before it.
  const int64_t forgotten = first.step + (first.eval ? 1 : 0);
  std::string events = tensorboard::opening(forgotten);
  for (const Row& row : latest) {
    if (row.step >= forgotten) events += tensorboard::event(row);
  }
  events_ = folder.write(tensorboard::file_name(), events, Survives::kProcessDeath);
}

std::vector<Row> MetricsLog::evaluations(const OutputFolder& folder) {
  const std::string log = read_file(folder.path() / kFileName).value_or("");
  std::vector<Row> rows;
  for (const std::string_view line : split(log, '\n')) {
    if (const auto row = line.contains("eval") ? row_on(line) : std::nullopt) rows.push_back(*row);
  }
  return rows;
}

void MetricsLog::add(const Row& row) {
  append(lines_, line_of(row));
  if (events_) append(events_, tensorboard::event(row));
}

void MetricsLog::append(const UniqueFd& file, std::string_view bytes) const {
  if (!write_all(file.get(), bytes)) throw_write_error(errno, "the metrics in " + folder_.path().native());
}

}  // namespace dtrain::engine
