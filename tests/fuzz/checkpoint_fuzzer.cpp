// Weights and checkpoints. Whatever opens can be sealed and opened again, with the same contents.

#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/checkpoint/tensor_file.hpp"
#include "dtrain/engine/checkpoint/torch_file.hpp"
#include "dtrain/engine/core/pickle.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"
#include "fuzz.hpp"

namespace dtrain::engine {
namespace {

std::optional<TensorFile> open(std::string_view bytes) try {
  return TensorFile::parse({bytes});
} catch (const Error&) {
  return std::nullopt;
}

/// Reads every byte of what a pickle gives.
void unpickle(std::string_view input) try {
  if (std::string_view rest = input; is_pickle(input)) {
    const Pickle pickle(rest);
    if (const Pickle::Value* data = pickle.root().find("data")) whole_numbers_in(*data).sum();
  }
  if (!is_torch_file(input)) return;
  for (const auto& [name, tensor] : parse_torch_file({input}).tensors) {
    if (tensor.numel() < 1 << 20) tensor.clone();
  }
} catch (const Error&) {
  return;
}

void run(std::string_view input) {
  unpickle(input);
  seal_is_intact(input);
  const std::optional<TensorFile> file = open(input);
  if (!file) return;

  const std::string sealed =
      fmt::to_string(fmt::join(EncodedFile({file->tensors}, /*sealed=*/true).parts(), ""));
  testing::require(seal_is_intact(sealed));
  const TensorFile again = TensorFile::parse({sealed});
  for (const auto& [name, tensor] : file->tensors) {
    const Tensor& copy = again.tensors.at(name);
    testing::require(copy.sizes() == tensor.sizes() && bytes_of(copy) == bytes_of(tensor));
  }
}

}  // namespace
}  // namespace dtrain::engine

void dtrain::testing::fuzz(std::string_view input) { engine::run(input); }
