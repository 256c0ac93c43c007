#include "part_check.hpp"

#include <bit>
#include <cstring>
#include <map>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"

namespace dtrain::state {
namespace {

/// The exponent bits of each number in 64 bits. A number is not finite if they are all set.
const std::map<std::string, uint64_t> kExponents{{"F16", 0x7C00'7C00'7C00'7C00},
                                                 {"BF16", 0x7F80'7F80'7F80'7F80},
                                                 {"F32", 0x7F80'0000'7F80'0000},
                                                 {"C64", 0x7F80'0000'7F80'0000},
                                                 {"F64", 0x7FF0'0000'0000'0000}};

struct Summary {
  uint64_t sum = 0;  ///< Of the whole words.
  bool is_finite = true;
};

/// Adding one to an exponent carries into the sign's place only if all its bits are set.
Summary summarize(std::string_view numbers, uint64_t exponents) {
  const uint64_t ones = exponents & ~(exponents << 1);
  const size_t whole = numbers.size() / sizeof(uint64_t) * sizeof(uint64_t);
  uint64_t word = 0;
  std::memcpy(&word, numbers.data() + whole, numbers.size() - whole);
  uint64_t carries = (word & exponents) + ones;
  uint64_t sum = 0;
  for (size_t at = 0; at < whole; at += sizeof word) {
    std::memcpy(&word, numbers.data() + at, sizeof word);
    carries |= (word & exponents) + ones;
    sum += word;
  }
  return {sum, (carries & ~exponents) == 0};
}

}  // namespace

BadTensors check_part(std::string_view file, const Copied& copied) try {
  uint64_t header_bytes = 0;
  const std::string_view rest = file.substr(sizeof header_bytes);
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  const std::string_view data = rest.substr(header_bytes);
  const auto header = parse_json(rest.substr(0, header_bytes));
  BadTensors bad_tensors;
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    const auto exponents = kExponents.find(tensor.at("dtype"));
    const bool must_be_finite = exponents != kExponents.end() && !copied.exempt.contains(name);
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    const Summary found = summarize(data.substr(begin, end - begin), must_be_finite ? exponents->second : 0);
    const auto sum = copied.sums.find(name);
    if (sum != copied.sums.end() && std::bit_cast<uint64_t>(sum->second) != found.sum) {
      bad_tensors.changed.insert(name);
    } else if (!found.is_finite && !bad_tensors.not_finite) {
      bad_tensors.not_finite = name;
    }
  }
  return bad_tensors;
} catch (const std::exception& error) {
  throw Error("a worker's state is no safetensors file: {}", error.what());
}

}  // namespace dtrain::state
