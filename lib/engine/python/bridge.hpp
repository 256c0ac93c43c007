#pragma once

// Calls between C++ and Python, whose other end is dtrain/_engine/bridge.py. They go through two operators of
// PyTorch's dispatcher, which converts tensors, keeps autograd's graph, and takes and drops the GIL.

#include <functional>

#include <nlohmann/json.hpp>

#include "dtrain/engine/config/options.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine::python {

using Json = nlohmann::json;

/// The arguments of a call, or its result.
struct Message {
  std::vector<Tree> trees;
  Json fields = Json::object();
};

/// Keeps a Python object alive.
class Object {
 public:
  /// The one through which all others are made.
  static const Object& host();
  /// Calls the section's `type` with its keys but the `reserved`, and adds them to the job's settings. `kind`
  /// is "model", "loss", "dataset" or "transform".
  static Object build(std::string_view kind, const Options& options,
                      const std::vector<std::string>& reserved);

  explicit Object(int64_t handle);

  int64_t handle() const { return *handle_; }
  /// Throws PythonError, or UsageError for what Python refuses.
  Message call(std::string_view method, const Message& arguments = {}) const;

 private:
  std::shared_ptr<const int64_t> handle_;
};

/// A function that Python can call by its handle, for as long as this lives.
class Callback {
 public:
  using Function = std::function<Message(const Message&)>;

  explicit Callback(Function function) : function_(std::move(function)) {}
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  /// Python must be told to forget it before this is destroyed.
  int64_t handle() const { return reinterpret_cast<intptr_t>(&function_); }

 private:
  Function function_;
};

/// Adds a section's arguments to the job's settings, as Python has sorted them into values and files.
void identify_arguments(const Options& options, const Json& sorted);

}  // namespace dtrain::engine::python
