#include "dtrain/engine/config/job_file.hpp"

#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/suggestions.hpp"

namespace dtrain::engine {
namespace {

constexpr size_t kMaxFileSize = size_t{1} << 20;
constexpr size_t kMostMistakesShown = 50;

}  // namespace

JobSource JobSource::read(std::filesystem::path path, std::vector<std::string> overrides) {
  auto text = read_file(path, kMaxFileSize + 1);
  if (!text) throw UsageError("cannot read the job file {}: {}", path.native(), error_text());
  if (text->size() > kMaxFileSize) {
    throw UsageError("{} is too large for a job file: the limit is {} MiB", path.native(),
                     kMaxFileSize >> 20);
  }
  return {std::move(path), *std::move(text), std::move(overrides)};
}

JobFile::JobFile(const JobSource& source) : path_(source.path), root_(parse_document(source.text, path_)) {
  if (root_.kind != Node::Kind::kMap) {
    throw UsageError(
        "{} is not a job: it should be a map with the keys data, model, loss, optimizer and train",
        path_.native());
  }
  for (const std::string& assignment : source.overrides) apply_override(root_, assignment);
}

std::string JobFile::advice_for(const std::string& key, const Section& section) const {
  if (key == "not_imported") {
    return "dtrain import could not carry these over. See to them, and then remove the key";
  }
  std::vector<std::string> homes;
  for (const auto& [name, other] : sections_) {
    const bool in_list = name.find_first_of("0123456789") != std::string::npos;
    if (!in_list && other.asked.contains(key)) homes.push_back(name.empty() ? "the top level" : name);
  }
  const std::vector<std::string> known(section.asked.begin(), section.asked.end());
  if (homes.empty()) return "unknown key; " + suggest(key, known);
  const std::string nearest = nearest_name(key, known);
  return fmt::format("unknown key here; it belongs in {}{}", fmt::join(homes, " or "),
                     nearest.empty() ? "" : fmt::format(", or did you mean {}?", nearest));
}

void JobFile::check() {
  for (const auto& [name, section] : sections_) {
    if (section.node == nullptr || section.abandoned) continue;
    const Options options(*this, section.node, name, section.node->line);
    for (const Node& entry : section.node->children) {
      if (section.asked.contains(entry.key) || entry.aliased) continue;
      const bool shown = mistakes_.size() < kMostMistakesShown;
      options.refuse(entry.key, shown ? advice_for(entry.key, section) : "unknown key");
      if (!shown) break;
    }
  }
  if (mistakes_.empty()) return;
  if (mistakes_.size() == 1) throw UsageError("{}", mistakes_.begin()->second);
  std::string list;
  size_t listed = 0;
  for (const auto& [line, mistake] : mistakes_) {
    if (listed++ < kMostMistakesShown) list += "\n" + mistake;
  }
  throw UsageError("the job has {}{} mistakes:{}", listed > kMostMistakesShown ? "over " : "",
                   std::min(listed, kMostMistakesShown), list);
}

}  // namespace dtrain::engine
