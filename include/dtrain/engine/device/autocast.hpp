#pragma once

#include <ATen/autocast_mode.h>

namespace dtrain::engine {

/// While it lives, this thread's operators run in `precision` where that is safe.
class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType precision)
      : device_(device), is_on_(precision != at::kFloat) {
    if (!is_on_) return;
    at::autocast::set_autocast_dtype(device, precision);
    at::autocast::set_autocast_cache_enabled(false);  // A weight is cast once a pass anyway.
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::increment_nesting();  // Or a model's own `with autocast` would end as the outermost.
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, false);
    if (is_on_ && at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  }

 private:
  at::DeviceType device_;
  bool is_on_;
};

}  // namespace dtrain::engine
