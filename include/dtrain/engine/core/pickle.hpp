#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

inline bool is_pickle(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

/// A Python pickle, read as data. Nothing that it names is imported or called: an object is only the record
/// of how it would be built.
class Pickle {
 public:
  /// Values may refer to each other in circles.
  struct Value {
    enum class Kind { kOther, kInteger, kText, kBytes, kSequence, kDict, kName, kCall, kPersistent };

    Kind kind = Kind::kOther;
    int64_t integer = 0;
    std::string_view text;  ///< Of a name, without its module.
    std::vector<const Value*>
        items;  ///< Keys and values in turn, for a dict or a call that is filled as one.
    const Value* callee = nullptr;
    const Value* arguments = nullptr;  ///< Of a call; or the id of what is persistent.
    const Value* state = nullptr;

    /// These throw Error if the value is something else.
    const Value& operator[](size_t index) const;
    int64_t number() const;
    std::vector<int64_t> numbers() const;

    /// A key may be text or bytes. Null if it has none such.
    const Value* find(std::string_view key) const;
    bool calls(std::string_view name) const { return kind == Kind::kCall && callee->text.starts_with(name); }
  };

  /// Takes one pickle, of protocol 2 to 5, off the front of `bytes`, which must outlive this. Throws Error.
  explicit Pickle(std::string_view& bytes);

  const Value& root() const { return *root_; }
  const std::deque<Value>& values() const { return values_; }

 private:
  std::deque<Value> values_;
  const Value* root_;
};

/// A copy of a list of whole numbers, or of a NumPy array of them. Throws Error.
Tensor whole_numbers_in(const Pickle::Value& value);

}  // namespace dtrain::engine
