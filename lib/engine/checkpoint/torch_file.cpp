#include "dtrain/engine/checkpoint/torch_file.hpp"

#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/core/pickle.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {
namespace {

using Pickled = Pickle::Value;
/// The bytes of the storage with this key.
using Storages = std::function<Bytes(const std::string&)>;

constexpr std::string_view kZipMark = "PK\x03\x04";

/// `id` is ("storage", its class, its key, its device, its elements).
at::ScalarType type_of_storage(const Pickled& id) {
  static const std::map<std::string_view, at::ScalarType> kTypes{
      {"FloatStorage", at::kFloat},       {"DoubleStorage", at::kDouble}, {"HalfStorage", at::kHalf},
      {"BFloat16Storage", at::kBFloat16}, {"LongStorage", at::kLong},     {"IntStorage", at::kInt},
      {"ShortStorage", at::kShort},       {"CharStorage", at::kChar},     {"ByteStorage", at::kByte},
      {"BoolStorage", at::kBool}};
  const auto found = kTypes.find(id[1].text);
  if (found == kTypes.end()) throw Error("it has tensors of the type {:?}", id[1].text.substr(0, 80));
  return found->second;
}

Tensor tensor_in(const Pickled& arguments, const Storages& storages) {
  if (arguments[0].kind != Pickled::Kind::kPersistent) throw Error("a tensor in it has no storage");
  const Pickled& id = *arguments[0].arguments;
  const at::ScalarType type = type_of_storage(id);
  const Bytes bytes = storages(std::string(id[2].text));
  const auto elements = static_cast<int64_t>(bytes.view.size() / c10::elementSize(type));
  return tensor_over(bytes, 0, {elements}, type)
      .as_strided(arguments[2].numbers(), arguments[3].numbers(), arguments[1].number());
}

TensorFile state_dict_in(const Pickled& root, const Storages& storages) {
  const Pickled* dict = &root;
  for (const char* key : {"model_state_dict", "state_dict", "model"}) {
    const Pickled* inner = root.find(key);
    if (inner != nullptr && !inner->items.empty()) dict = inner;
  }
  TensorFile file;
  for (size_t index = 0; index + 1 < dict->items.size(); index += 2) {
    const Pickled* value = dict->items[index + 1];
    if (value->calls("_rebuild_parameter")) value = &(*value->arguments)[0];
    if (!value->calls("_rebuild_tensor_v2")) continue;
    file.tensors[std::string((*dict)[index].text)] = tensor_in(*value->arguments, storages);
  }
  if (file.tensors.empty()) {
    throw Error("it holds no state dict. Write one with torch.save(model.state_dict(), FILE)");
  }

  constexpr std::string_view kWrapper = "module.";
  if (!std::ranges::all_of(file.tensors,
                           [&](const auto& entry) { return entry.first.starts_with(kWrapper); })) {
    return file;
  }
  TensorFile bare;
  for (const auto& [name, tensor] : file.tensors) bare.tensors[name.substr(kWrapper.size())] = tensor;
  return bare;
}

TensorFile parse_zip(const Bytes& bytes) {
  caffe2::serialize::PyTorchStreamReader archive(
      std::make_shared<caffe2::serialize::MemoryReadAdapter>(bytes.view.data(), bytes.view.size()));
  std::map<std::string, Bytes> records;
  const auto record = [&](const std::string& name) {
    if (!records.contains(name)) {
      // torch.save compresses nothing.
      if (archive.getRecordSize(name) > bytes.view.size()) throw Error("its archive is damaged");
      auto [data, size] = archive.getRecord(name);
      const auto owner = std::make_shared<at::DataPtr>(std::move(data));
      records[name] = {{static_cast<const char*>(owner->get()), size}, owner};
    }
    return records[name];
  };
  std::string_view pickle = record("data.pkl").view;
  return state_dict_in(Pickle(pickle).root(), [&](const std::string& key) { return record("data/" + key); });
}

/// Three pickles of preamble, the object, the storages' keys, and then each storage's length and bytes.
TensorFile parse_pickles(const Bytes& bytes) {
  std::string_view rest = bytes.view;
  for (int preamble = 0; preamble < 3; ++preamble) const Pickle skipped(rest);
  const Pickle object(rest);
  const Pickle keys(rest);
  std::map<std::string_view, size_t> element_sizes;
  for (const Pickled& value : object.values()) {
    if (value.kind != Pickled::Kind::kPersistent || (*value.arguments)[0].text != "storage") continue;
    element_sizes[(*value.arguments)[2].text] = c10::elementSize(type_of_storage(*value.arguments));
  }
  std::map<std::string, Bytes> storages;
  for (const Pickled* key : keys.root().items) {
    uint64_t elements = 0;
    const size_t each = element_sizes[key->text];
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&elements), sizeof elements));
    if (each == 0 || elements > rest.size() / each) throw Error("it is damaged or cut short");
    const auto copy = std::make_shared<const std::string>(rest.substr(0, elements * each));  // To align it.
    storages[std::string(key->text)] = {*copy, copy};
    rest.remove_prefix(copy->size());
  }
  return state_dict_in(object.root(), [&](const std::string& key) { return storages[key]; });
}

}  // namespace

bool is_torch_file(std::string_view bytes) {
  // The ninth byte of a safetensors file opens its header, whatever its length looks like.
  return (bytes.starts_with(kZipMark) || is_pickle(bytes)) && bytes.size() > 8 && bytes[8] != '{';
}

TensorFile parse_torch_file(const Bytes& bytes) try {
  return bytes.view.starts_with(kZipMark) ? parse_zip(bytes) : parse_pickles(bytes);
} catch (const c10::Error& error) {
  throw Error("it is damaged, or not from torch.save: {:.120}", error.msg());
}

}  // namespace dtrain::engine
