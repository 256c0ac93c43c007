#pragma once

// The state of a job with sharded parameters. Each rank stores its own stretch of a tensor, flat, as a
// *piece* that is named for where it begins: "model/fc.weight@4096".

#include <map>
#include <string>

#include <ATen/core/Tensor.h>

namespace dtrain::engine {

std::string piece_name(std::string_view name, int64_t begin);

/// That of the tensor, whether `name` is a piece's or its own.
std::string_view whole_name(std::string_view name);

/// Fills the flat `destination` with the elements of a tensor from `begin` on, whether `state` has that whole
/// or in pieces. Throws UsageError if some are not there.
void copy_stretch(const std::map<std::string, at::Tensor>& state, const std::string& name, int64_t begin,
                  const at::Tensor& destination);

}  // namespace dtrain::engine
