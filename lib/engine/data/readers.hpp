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

/// Whether target images of bytes are pictures, to be divided by 255. If all their values are small they may
/// be masks instead, and the job has to say.
bool scales_target_images(const Options& options, int64_t count, const std::function<Tensor(int64_t)>& image);

}  // namespace dtrain::engine
