#include "dtrain/launcher/state/finite.hpp"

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

/// Adding one to an exponent carries into the sign's place only if all its bits are set.
bool is_finite(std::string_view numbers, uint64_t exponents) {
  const uint64_t ones = exponents & ~(exponents << 1);
  const size_t whole = numbers.size() / sizeof(uint64_t) * sizeof(uint64_t);
  uint64_t word = 0;
  std::memcpy(&word, numbers.data() + whole, numbers.size() - whole);
  uint64_t sums = (word & exponents) + ones;
  for (size_t at = 0; at < whole; at += sizeof word) {
    std::memcpy(&word, numbers.data() + at, sizeof word);
    sums |= (word & exponents) + ones;
  }
  return (sums & ~exponents) == 0;
}

}  // namespace

std::optional<std::string> find_non_finite(std::string_view file, const std::set<std::string>& exempt) try {
  uint64_t header_bytes = 0;
  const std::string_view rest = file.substr(sizeof header_bytes);
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  const std::string_view data = rest.substr(header_bytes);
  const auto header = nlohmann::json::parse(rest.substr(0, header_bytes));
  for (const auto& [name, tensor] : header.items()) {
    const auto exponents = kExponents.find(name == "__metadata__" ? "" : tensor.at("dtype"));
    if (exponents == kExponents.end() || exempt.contains(name)) continue;
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    if (!is_finite(data.substr(begin, end - begin), exponents->second)) return name;
  }
  return std::nullopt;
} catch (const std::exception& error) {
  throw Error("a worker's state is no safetensors file: {}", error.what());
}

}  // namespace dtrain::state
