// A job file, with its first line as an override.

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/document.hpp"
#include "fuzz.hpp"

void dtrain::testing::fuzz(std::string_view input) try {
  const auto [first, rest] = split_once(input, '\n').value_or(std::pair(input, input));
  engine::Node root = engine::parse_document(rest, "job.yaml");
  engine::apply_override(root, first);
} catch (const UsageError&) {
  return;
}
