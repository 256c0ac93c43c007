#include "dtrain/engine/checkpoint/tensor_file.hpp"

#include <algorithm>
#include <cstring>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {
namespace {

struct TypeName {
  std::string_view name;
  at::ScalarType type;
};
constexpr TypeName kTypes[] = {{"F64", at::kDouble},    {"F32", at::kFloat}, {"F16", at::kHalf},
                               {"BF16", at::kBFloat16}, {"I64", at::kLong},  {"I32", at::kInt},
                               {"I16", at::kShort},     {"I8", at::kChar},   {"U8", at::kByte},
                               {"BOOL", at::kBool}};

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxHeader = size_t{100} << 20;
// The checksum is of the file with these zeros in its place.
constexpr std::string_view kSealKey = R"("checksum":")";
constexpr std::string_view kBlankSeal = "0000000000000000";

Tensor parse_tensor(const std::string& name, const nlohmann::json& entry, const Bytes& data) {
  const auto type_name = entry.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, type_name, &TypeName::name);
  if (type == std::end(kTypes)) throw Error("{} has the unsupported type {:?}", name, type_name);
  const auto shape = entry.at("shape").get<std::vector<int64_t>>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<size_t, 2>>();
  if (end > data.view.size()) throw Error("it is truncated");
  if (begin > end || size_in_bytes(shape, type->type) != static_cast<double>(end - begin)) {
    throw Error("the size of {} does not match its shape", name);
  }
  return begin == end ? at::empty(0, type->type).view(shape) : tensor_over(data, begin, shape, type->type);
}

}  // namespace

TensorFile TensorFile::parse(const Bytes& bytes) try {
  uint64_t length = kMaxHeader;
  if (bytes.view.size() > kLengthBytes) std::memcpy(&length, bytes.view.data(), kLengthBytes);
  if (length >= kMaxHeader || bytes.view[kLengthBytes] != '{') throw Error("it is not a safetensors file");
  if (length > bytes.view.size() - kLengthBytes) throw Error("it is truncated");
  const auto header = parse_json(bytes.view.substr(kLengthBytes, length));
  const Bytes data{bytes.view.substr(kLengthBytes + length), bytes.owner};
  TensorFile file;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      file.tensors[name] = parse_tensor(name, entry, data);
    } else if (!entry.is_null()) {
      entry.get_to(file.metadata);
    }
  }
  return file;
} catch (const nlohmann::json::exception&) {
  throw Error("its header is damaged");
} catch (const c10::Error&) {
  throw Error("its header is damaged");
}

EncodedFile::EncodedFile(const TensorFile& file, bool sealed) {
  // Wider elements go first, which keeps every tensor aligned.
  std::vector<std::pair<std::string, Tensor>> ordered(file.tensors.begin(), file.tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& entry) { return entry.second.element_size(); });
  nlohmann::json header{{"__metadata__", file.metadata}};
  if (sealed) header["__metadata__"]["checksum"] = kBlankSeal;
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &TypeName::type);
    if (type == std::end(kTypes)) throw Error("cannot save {}, which is {}", name, Tree(tensor).describe());
    header[name] = {{"dtype", type->name},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
    tensors_.push_back(tensor.cpu().contiguous());
  }
  header_ = std::string(kLengthBytes, '\0') + dump_json(header);
  header_.append((kLengthBytes - header_.size() % kLengthBytes) % kLengthBytes, ' ');
  const uint64_t length = header_.size() - kLengthBytes;
  std::memcpy(header_.data(), &length, kLengthBytes);
  if (sealed) header_.replace(header_.find(kSealKey) + kSealKey.size(), kBlankSeal.size(), checksum(parts()));
}

std::vector<std::string_view> EncodedFile::parts() const {
  std::vector<std::string_view> parts{header_};
  for (const Tensor& tensor : tensors_) parts.push_back(bytes_of(tensor));
  return parts;
}

size_t EncodedFile::size() const {
  size_t size = 0;
  for (const std::string_view part : parts()) size += part.size();
  return size;
}

bool seal_is_intact(std::string_view bytes) {
  const size_t key = bytes.substr(0, kMaxHeader).find(kSealKey);
  const size_t seal = key + kSealKey.size();
  if (key == std::string_view::npos || seal + kBlankSeal.size() > bytes.size()) return false;
  return bytes.substr(seal, kBlankSeal.size()) ==
         checksum(std::array{bytes.substr(0, seal), kBlankSeal, bytes.substr(seal + kBlankSeal.size())});
}

}  // namespace dtrain::engine
