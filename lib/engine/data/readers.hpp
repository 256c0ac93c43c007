#pragma once

#include "dtrain/engine/data/dataset.hpp"

namespace dtrain::engine {

std::shared_ptr<Dataset> read_idx(const Options& options);
std::shared_ptr<Dataset> read_cifar(const Options& options);
std::shared_ptr<Dataset> read_numpy(const Options& options);
std::shared_ptr<Dataset> read_tokens(const Options& options);
std::shared_ptr<Dataset> read_image_folder(const Options& options);
std::shared_ptr<Dataset> read_paired_folders(const Options& options);

inline constexpr const char* kScaleTargetsKey = "scale_targets";

/// Whether target images are pictures, to be scaled to [0, 1]. If all their values are small they may be
/// masks instead, and the job has to say. `largest` gives an image's largest value.
bool scales_target_images(const Options& options, int64_t count, const std::function<int(int64_t)>& largest);

}  // namespace dtrain::engine
