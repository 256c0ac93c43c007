#include "dtrain/engine/parallel/blocks.hpp"

#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/patterns.hpp"

namespace dtrain::engine {
namespace {

void add_blocks(const torch::nn::Module& parent, const std::string& prefix,
                const std::vector<std::string>& patterns, std::vector<Block>& blocks) {
  for (const auto& child : parent.named_children()) {
    const std::string name = prefix + child.key();
    auto* module = child.value()->as<Model>();
    const bool is_chosen =
        patterns.empty() ? parse_number<int>(child.key()).has_value() : any_covers(patterns, name);
    if (!is_chosen || module == nullptr || !module->is_called()) {
      add_blocks(*child.value(), name + '.', patterns, blocks);
    } else if (!module->parameters().empty()) {
      blocks.push_back({name, module});
    }
  }
}

}  // namespace

std::vector<Block> find_blocks(Model& model, const std::vector<std::string>& patterns) {
  std::vector<Block> blocks;
  add_blocks(model, "", patterns, blocks);
  return blocks;
}

}  // namespace dtrain::engine
