#include "bridge.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/engine/config/interpreter.hpp"
#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/fingerprint.hpp"

namespace dtrain::engine::python {
namespace {

namespace fs = std::filesystem;

/// A Message as JSON, in which each tensor is its place in the list.
using Packed = std::tuple<std::string, std::vector<Tensor>>;

Json pack(const Tree& tree, std::vector<Tensor>& tensors) {
  const auto add = [&](const Tensor& tensor) {
    tensors.push_back(tensor);
    return tensors.size() - 1;
  };
  if (tree.is_tensor()) return tree.tensor().defined() ? Json(add(tree.tensor())) : Json();
  Json parts = tree.is_list() ? Json::array() : Json::object();
  if (tree.is_list()) {
    for (const Tree& item : tree.list()) parts.push_back(pack(item, tensors));
  } else {
    for (const auto& [key, value] : tree.map()) parts[key] = pack(value, tensors);
  }
  return Json::array({std::move(parts), tree.form() ? Json(add(*tree.form())) : Json()});
}

Tree unpack(const Json& node, at::TensorList tensors) {
  if (node.is_number()) return tensors.at(node.get<size_t>());
  Tree::List list;
  Tree::Map map;
  const Json& parts = node.at(0);
  for (const auto& [key, part] : parts.items()) {
    (parts.is_array() ? list.emplace_back() : map[key]) = unpack(part, tensors);
  }
  Tree tree = parts.is_array() ? Tree(std::move(list)) : Tree(std::move(map));
  tree.set_form(std::make_shared<const Tensor>(tensors.at(node.at(1).get<size_t>())));
  return tree;
}

Packed encode(const Message& message, Json envelope = Json::object()) {
  std::vector<Tensor> tensors;
  Json& trees = envelope["trees"] = Json::array();
  for (const Tree& tree : message.trees) trees.push_back(pack(tree, tensors));
  envelope["fields"] = message.fields;
  return {dump_json(envelope), std::move(tensors)};
}

Message decode(std::string_view text, at::TensorList tensors) {
  Json envelope = parse_json<Json>(text);
  if (envelope.contains("refusal")) throw UsageError("{}", envelope["refusal"].get<std::string>());
  if (envelope.contains("error")) throw PythonError(envelope["error"], envelope["traceback"]);
  Message message{.fields = std::move(envelope.at("fields"))};
  for (const Json& node : envelope.at("trees")) message.trees.push_back(unpack(node, tensors));
  return message;
}

Message call_python(int64_t handle, std::string_view method, const Message& arguments) {
  static const auto kOperator = c10::Dispatcher::singleton().findSchemaOrThrow("dtrain::call_python", "");
  auto [text, tensors] = encode(arguments, {{"method", method}});
  torch::jit::Stack stack{handle, std::move(text), std::move(tensors)};
  kOperator.callBoxed(stack);
  return decode(stack.at(0).toStringRef(), stack.at(1).toTensorVector());
}

void release(const int64_t* handle) try {
  const std::unique_ptr<const int64_t> owned(handle);
  if (*handle != 0) call_python(0, "release", {.fields = {{"handle", *handle}}});
} catch (const std::exception& error) {
  fmt::print(stderr, "dtrain: cannot let go of a Python object: {}\n", error.what());
}

Packed call_engine(int64_t handle, std::string_view text, at::TensorList tensors) try {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): see Callback::handle.
  return encode((*reinterpret_cast<const Callback::Function*>(handle))(decode(text, tensors)));
} catch (const UsageError& error) {
  return {dump_json(Json{{"refusal", error.what()}}), {}};
}

/// Hidden files are left out, since tools leave them behind.
std::string fingerprint_path(const fs::path& path) {
  if (!is_directory(path)) return fingerprint_file(path);
  std::vector<std::string> names;
  for (auto entry = fs::recursive_directory_iterator(path); entry != end(entry); ++entry) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__pycache__") {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      names.push_back(entry->path().lexically_relative(path));
    }
  }
  std::ranges::sort(names);
  std::vector<uint64_t> checksums = checksum_files(path, names);
  for (const std::string& name : names) checksums.push_back(checksum_number(name));
  return fingerprint_of(checksums);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtrain, library) {
  library.def("call_python(int handle, str text, Tensor[] tensors) -> (str, Tensor[])");
  library.def("call_engine(int handle, str text, Tensor[] tensors) -> (str, Tensor[])", call_engine);
}

Object::Object(int64_t handle) : handle_(new int64_t(handle), release) {}

const Object& Object::host() {
  static const Object kHost(0);
  return kHost;
}

Object Object::build(std::string_view kind, const Options& options,
                     const std::vector<std::string>& reserved) {
  const Json built = host()
                         .call("build", {.fields = {{"kind", kind},
                                                    {"name", options.name()},
                                                    {"section", options.arguments(reserved)},
                                                    {"folder", options.folder().native()}}})
                         .fields;
  Object object(built.at("handle"));
  identify_arguments(options, built);
  return object;
}

Message Object::call(std::string_view method, const Message& arguments) const {
  return call_python(handle(), method, arguments);
}

void identify_arguments(const Options& options, const Json& sorted) {
  for (const auto& [key, value] : sorted.at("values").items()) options.identify(key, value);
  for (const auto& [key, path] : sorted.at("files").items()) {
    options.identify(key, fingerprint_path(path.get<std::string>()));
  }
}

}  // namespace dtrain::engine::python
