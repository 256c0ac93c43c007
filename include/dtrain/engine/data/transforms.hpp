#pragma once

#include <optional>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/core/random.hpp"
#include "dtrain/engine/data/image.hpp"

namespace dtrain::engine {

/// An input image and, for image-to-image jobs, its target. Geometry is given in the input's pixels and
/// applied to both, so the target may be a whole number of times larger.
class Scene {
 public:
  Image input;
  std::optional<Image> target;
  bool target_is_spatial = false;  ///< The target is no image, yet may hold positions, as boxes do.

  void crop(const Box& box);
  void flip();
  void resize(int64_t height, int64_t width);

 private:
  int64_t target_scale() const;
};

/// Called from several threads at once. All chance comes from `random`.
class Transform {
 public:
  virtual ~Transform() = default;
  virtual void apply(Scene& scene, Random& random) const = 0;

  /// What stands in for it where nothing may be random, as when predicting.
  virtual void apply_without_chance(Scene& scene) const {
    Random fixed(Purpose::kAugmentation, {});
    apply(scene, fixed);
  }
  /// How it changes pixels' values, if it does. Training and evaluation should agree in that.
  virtual std::string describe_value_change() const { return ""; }
};

Registry<Transform>& transforms();

}  // namespace dtrain::engine
