#include "data_file.hpp"

#include "dtrain/engine/core/fingerprint.hpp"

namespace dtrain::engine {

DataFile::DataFile(std::filesystem::path path, Access access) : path_(std::move(path)) {
  constexpr size_t kMostCopied = size_t{16} << 20;
  ::stat(path_.c_str(), &seen_);
  bytes_ = map_file(path_);
  if (access == Access::kMapped) return;
  if (is_gzipped(bytes_.view)) {
    bytes_ = unpack_file(path_);
    mapped_ = false;
  } else if (bytes_.view.size() <= kMostCopied) {
    const auto copy = std::make_shared<const std::string>(bytes_.view);
    bytes_ = {*copy, copy};
    mapped_ = false;
  }
}

std::string DataFile::fingerprint() const {
  if (fingerprint_.empty()) fingerprint_ = mapped_ ? fingerprint_file(path_) : fingerprint_bytes(bytes_.view);
  return fingerprint_;
}

bool DataFile::has_changed() const {
  struct stat now{};
  // A file that was removed or replaced lives on behind its mapping.
  if (!mapped_ || ::stat(path_.c_str(), &now) != 0 || now.st_ino != seen_.st_ino) return false;
  if (now.st_ctim.tv_sec == seen_.st_ctim.tv_sec && now.st_ctim.tv_nsec == seen_.st_ctim.tv_nsec) {
    return false;
  }
  if (now.st_size != seen_.st_size || fingerprint_file(path_) != fingerprint_) return true;
  seen_ = now;
  return false;
}

}  // namespace dtrain::engine
