// A job file, with its first line as an override; or after an empty line, a configuration to import.

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/document.hpp"
#include "dtrain/engine/torchdistill/import.hpp"
#include "fuzz.hpp"

void dtrain::testing::fuzz(std::string_view input) try {
  const auto [first, rest] = split_once(input, '\n').value_or(std::pair(input, input));
  if (first.empty()) engine::torchdistill::import_configuration(rest, "config.yaml");
  engine::Node root = engine::parse_document(rest, "job.yaml");
  engine::apply_override(root, first);
} catch (const UsageError&) {
  return;
}
