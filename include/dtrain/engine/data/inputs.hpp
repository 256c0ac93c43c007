#pragma once

// Inputs that have no targets, read as a job's own data would be. Both throw UsageError.

#include "dtrain/engine/data/dataset.hpp"

namespace dtrain::engine {

/// A .npy or IDX file, with the `layout` and scaling that the data set `like` gives. For a job of `tokens`,
/// a flat one is a single sequence.
std::shared_ptr<Dataset> open_array_inputs(const std::filesystem::path& path, const Options& like,
                                           bool tokens);

/// An image, or those at any depth of a folder.
std::shared_ptr<Dataset> open_image_inputs(const std::filesystem::path& path, const Options& like,
                                           int channels);

}  // namespace dtrain::engine
