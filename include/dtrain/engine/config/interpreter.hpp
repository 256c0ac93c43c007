#pragma once

// What the engine knows of Python. It links none: a job with Python components runs in a Python process,
// which loads the engine as a library and installs an Interpreter.

#include <stdexcept>
#include <string>
#include <string_view>

#include "dtrain/engine/config/settings.hpp"

namespace at {
class Tensor;
}

namespace dtrain::engine {

class Options;
struct Split;

/// Whether a section's `type` names a Python callable.
inline bool is_python_type(std::string_view type) { return type.contains('.'); }

/// An exception in the user's Python code.
class PythonError : public std::runtime_error {
 public:
  PythonError(const std::string& message, std::string traceback)
      : std::runtime_error(message), traceback_(std::move(traceback)) {}

  const std::string& traceback() const { return traceback_; }

 private:
  std::string traceback_;
};

class Interpreter {
 public:
  virtual ~Interpreter() = default;

  /// Autograd may run Python, whose exceptions only Python can pass on.
  virtual void backward(const at::Tensor& loss, const at::Tensor& gradient) = 0;

  /// For the job's identity: checksums of the user's own modules that are loaded, and a script's arguments.
  virtual Settings sources() = 0;

  /// The main thread's frames in the user's code, as Python prints them. From any thread.
  virtual std::string stack() = 0;

  /// Gives the split a Pipeline, if its data set or any of its transforms is Python's. `options` is its
  /// section, and `training` is the one whose `collate` it takes if it has none.
  virtual void add_pipeline(Split& split, const Options& options, const Options& training) = 0;
};

/// Null outside a Python process.
Interpreter*& interpreter();

}  // namespace dtrain::engine
