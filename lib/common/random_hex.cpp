#include "dtrain/common/random_hex.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"

namespace dtrain {

std::string random_hex(size_t digits) {
  std::vector<unsigned char> bytes((digits + 1) / 2);
  // glibc has a function for it only from 2.25.
  if (::syscall(SYS_getrandom, bytes.data(), bytes.size(), 0) < 0) {
    throw Error("cannot get random bytes: {}", error_text());
  }
  return fmt::format("{:02x}", fmt::join(bytes, "")).substr(0, digits);
}

}  // namespace dtrain
