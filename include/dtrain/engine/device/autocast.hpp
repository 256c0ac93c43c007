#pragma once

#include <ATen/autocast_mode.h>

namespace dtrain::engine {

/// While it lives, this thread's operators run in `precision` where that is safe.
class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType precision) : device_(device) {
    if (precision == at::kFloat) return;
    at::autocast::set_autocast_dtype(device, precision);
    at::autocast::set_autocast_cache_enabled(false);  // A weight is cast once a pass anyway.
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

 private:
  at::DeviceType device_;
};

}  // namespace dtrain::engine
