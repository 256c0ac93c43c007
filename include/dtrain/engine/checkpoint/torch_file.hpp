#pragma once

#include "dtrain/engine/checkpoint/tensor_file.hpp"

namespace dtrain::engine {

/// Whether it may be from torch.save: a zip archive or, from before PyTorch 1.6, pickles.
bool is_torch_file(std::string_view bytes);

/// The state dict in such a file: the whole, or what it has as `model`, `state_dict` or `model_state_dict`,
/// without the `module.` that DDP adds. None of the file's code runs. Throws Error, as TensorFile::parse
/// does.
TensorFile parse_torch_file(const Bytes& bytes);

}  // namespace dtrain::engine
