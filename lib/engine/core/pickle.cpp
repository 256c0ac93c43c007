#include "dtrain/engine/core/pickle.hpp"

#include <map>
#include <ranges>

#include <ATen/ops/tensor.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {
namespace {

using Pickled = Pickle::Value;
using enum Pickled::Kind;

constexpr size_t kMostPickledValues = 4'000'000;

/// The opcodes of protocols 2 to 5, as the standard library's pickletools names them.
enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

class Unpickler {
 public:
  Unpickler(std::string_view& bytes, std::deque<Pickled>& values) : bytes_(bytes), values_(values) {}

  const Pickled* run() {
    for (Opcode opcode = kProto; (opcode = static_cast<Opcode>(number(1))) != kStop;) {
      if (!read_plain(opcode) && !read_container(opcode)) read_other(opcode);
      if (values_.size() + stack_.size() + marks_.size() + memo_.size() > kMostPickledValues) {
        throw Error("its pickle has over {} values", kMostPickledValues);
      }
    }
    return pop();
  }

 private:
  using enum Opcode;

  bool read_plain(Opcode opcode) {
    switch (opcode) {
      case kNone:
        return push({});
      case kBinFloat:
        return push({.text = take(8)});
      case kNewFalse:
      case kNewTrue:
        return push({kInteger, opcode == kNewTrue ? 1 : 0});
      case kBinInt1:
        return push({kInteger, static_cast<int64_t>(number(1))});
      case kBinInt2:
        return push({kInteger, static_cast<int64_t>(number(2))});
      case kBinInt:
        return push({kInteger, static_cast<int32_t>(number(4))});
      case kLong1:
        return push(long_of(number(1)));
      case kShortBinUnicode:
        return push({.kind = kText, .text = take(number(1))});
      case kBinUnicode:
        return push({.kind = kText, .text = take(number(4))});
      case kShortBinString:
      case kShortBinBytes:
        return push({.kind = kBytes, .text = take(number(1))});
      case kBinString:
      case kBinBytes:
        return push({.kind = kBytes, .text = take(number(4))});
      case kBinBytes8:
      case kByteArray8:
        return push({.kind = kBytes, .text = take(number(8))});
      default:
        return false;
    }
  }

  bool read_container(Opcode opcode) {
    switch (opcode) {
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        return push({kSequence});
      case kEmptyDict:
        return push({kDict});
      case kTuple1:
        return push({.kind = kSequence, .items = pop(1)});
      case kTuple2:
        return push({.kind = kSequence, .items = pop(2)});
      case kTuple3:
        return push({.kind = kSequence, .items = pop(3)});
      case kTuple:
      case kFrozenSet:
        return push({.kind = kSequence, .items = pop_marked()});
      case kAppend:
        return extend(pop(1));
      case kSetItem:
        return extend(pop(2));
      case kAppends:
      case kSetItems:
      case kAddItems:
        return extend(pop_marked());
      default:
        return false;
    }
  }

  void read_other(Opcode opcode) {
    switch (opcode) {
      case kProto:
        take(1);
        break;
      case kFrame:
        take(8);
        break;
      case kMark:
        marks_.push_back(stack_.size());
        break;
      case kPop:
        pop();
        break;
      case kPopMark:
        pop_marked();
        break;
      case kBinPut:
      case kLongBinPut:
      case kMemoize: {
        const uint64_t key = opcode == kMemoize ? memo_.size() : number(opcode == kBinPut ? 1 : 4);
        memo_[key] = top();
        break;
      }
      case kBinGet:
      case kLongBinGet: {
        const auto found = memo_.find(number(opcode == kBinGet ? 1 : 4));
        if (found == memo_.end()) damaged();
        stack_.push_back(found->second);
        break;
      }
      case kGlobal:
        line();
        push({.kind = kName, .text = line()});
        break;
      case kStackGlobal:
        push({.kind = kName, .text = pop(2).back()->text});
        break;
      case kReduce:
      case kNewObj:
      case kNewObjEx: {
        const auto parts = pop(opcode == kNewObjEx ? 3 : 2);
        push({.kind = kCall, .callee = parts[0], .arguments = parts[1]});
        break;
      }
      case kBuild: {
        const Pickled* state = pop();
        top()->state = state;
        break;
      }
      case kBinPersId:
        push({.kind = kPersistent, .arguments = pop()});
        break;
      default:
        damaged();
    }
  }

  [[noreturn]] static void damaged() { throw Error("its pickle is damaged or cut short"); }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size()) damaged();
    return std::exchange(bytes_, bytes_.substr(count)).substr(0, count);
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  uint64_t number(size_t size) {
    uint64_t value = 0;
    for (const char byte : take(size) | std::views::reverse) value = value << 8 | static_cast<uint8_t>(byte);
    return value;
  }

  Pickled long_of(size_t size) {
    if (size == 0 || size > 8) return {.kind = size == 0 ? kInteger : kOther, .text = take(size)};
    const size_t unused = 64 - 8 * size;
    return {kInteger, static_cast<int64_t>(number(size) << unused) >> unused};
  }

  bool push(Pickled value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }

  bool extend(const std::vector<const Pickled*>& items) {
    top()->items.append_range(items);
    return true;
  }

  Pickled* top() const {
    if (stack_.empty()) damaged();
    return stack_.back();
  }

  const Pickled* pop() { return pop(1).front(); }

  std::vector<const Pickled*> pop(size_t count) {
    if (count > stack_.size()) damaged();
    std::vector<const Pickled*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const Pickled*> pop_marked() {
    if (marks_.empty()) damaged();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  std::string_view& bytes_;
  std::deque<Pickled>& values_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Pickled*> memo_;
};

/// Protocol 2 has no bytes, so Python 3 writes them as text, one character for each.
std::string raw_bytes_in(const Pickled& value) {
  if (!value.calls("encode")) return std::string(value.text);
  std::string bytes;
  uint8_t lead = 0;
  for (const uint8_t byte : (*value.arguments)[0].text) {
    if (byte < 0xc0) bytes += static_cast<char>(byte < 0x80 ? byte : lead << 6 | (byte & 0x3f));
    lead = byte;
  }
  return bytes;
}

}  // namespace

Pickle::Pickle(std::string_view& bytes) : root_(Unpickler(bytes, values_).run()) {}

const Pickle::Value& Pickle::Value::operator[](size_t index) const {
  if (index >= items.size()) throw Error("its pickle lacks an item");
  return *items[index];
}

int64_t Pickle::Value::number() const {
  if (kind != kInteger) throw Error("its pickle has something else where a whole number belongs");
  return integer;
}

std::vector<int64_t> Pickle::Value::numbers() const {
  return items | std::views::transform(&Value::number) | std::ranges::to<std::vector>();
}

const Pickle::Value* Pickle::Value::find(std::string_view key) const {
  for (size_t index = 0; index + 1 < items.size() && kind != kSequence; index += 2) {
    const Value& name = *items[index];
    if ((name.calls("encode") ? (*name.arguments)[0] : name).text == key) return items[index + 1];
  }
  return nullptr;
}

Tensor whole_numbers_in(const Pickle::Value& value) {
  if (value.kind == kSequence) return at::tensor(value.numbers(), at::kLong);
  const bool is_buffer = value.calls("_frombuffer");
  if (!is_buffer && (!value.calls("_reconstruct") || value.state == nullptr)) {
    throw Error("its pickle has neither a list nor an array where one belongs");
  }
  const Pickled& parts = is_buffer ? *value.arguments : *value.state;
  const Pickled& dtype = parts[is_buffer ? 1 : 2];
  const std::vector<int64_t> shape = parts[is_buffer ? 2 : 1].numbers();
  const bool is_fortran = is_buffer ? parts[3].text != "C" : parts[3].number() != 0;
  static const std::map<std::string_view, at::ScalarType> kTypes{
      {"u1", at::kByte}, {"i4", at::kInt}, {"i8", at::kLong}};
  const auto type = kTypes.find(dtype.calls("dtype") ? (*dtype.arguments)[0].text : "");
  const auto bytes = std::make_shared<const std::string>(raw_bytes_in(parts[is_buffer ? 0 : 4]));
  if (type == kTypes.end() || dtype.state == nullptr || (*dtype.state)[1].text == ">" || is_fortran ||
      bytes->empty() || size_in_bytes(shape, type->second) != static_cast<double>(bytes->size())) {
    throw Error("its pickle has an array that is not plain uint8, int32 or int64");
  }
  return tensor_over({*bytes, bytes}, 0, shape, type->second);
}

}  // namespace dtrain::engine
