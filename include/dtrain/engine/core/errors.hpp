#pragma once

#include "dtrain/common/error.hpp"

namespace dtrain::engine {

/// The job is as the user meant it, yet a restart would only fail in the same way, as on a full disk.
class PermanentError : public Error {
 public:
  using Error::Error;
};

/// Training has produced a NaN or an infinity.
class NotFinite : public PermanentError {
 public:
  using PermanentError::PermanentError;
};

}  // namespace dtrain::engine
