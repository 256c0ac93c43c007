#include "dtrain/engine/core/fingerprint.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "checksum_cache.hpp"
#include "dtrain/common/clock.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;
using Entry = ChecksumCache::Entry;

/// A file's checksum is that of its blocks' checksums, so this size is part of every stored fingerprint.
constexpr int64_t kBlockBytes = int64_t{1} << 20;
/// Up to these, reading is about as quick as remembering.
constexpr size_t kFewFiles = 256;
constexpr int64_t kFewBytes = int64_t{32} << 20;

/// Calls `work` for each index below `count`. Most of it is waiting for a disk, so few cores get more
/// threads.
void in_parallel(size_t count, const std::function<void(size_t)>& work) {
  const size_t threads = std::min<size_t>(std::clamp(std::thread::hardware_concurrency(), 4U, 32U), count);
  const size_t stride = std::clamp<size_t>(count / 256, 1, 64);
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t begin = 0; (begin = next.fetch_add(stride)) < count;) {
      for (size_t index = begin; index < std::min(begin + stride, count); ++index) work(index);
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (auto& helper : helpers) helper.get();
}

/// 0 for a file that changed so lately that another change might leave its times as they are.
uint64_t stamp_of(const struct stat& status, double now) {
  const double tick = status.st_ctim.tv_nsec == 0 ? 2 : 0.05;  // Some file systems keep whole seconds.
  const double changed =
      static_cast<double>(status.st_ctim.tv_sec) + 1e-9 * static_cast<double>(status.st_ctim.tv_nsec);
  if (std::abs(now - changed) < tick) return 0;
  const std::array<int64_t, 6> facts{static_cast<int64_t>(status.st_ino),
                                     status.st_size,
                                     status.st_mtim.tv_sec,
                                     status.st_mtim.tv_nsec,
                                     status.st_ctim.tv_sec,
                                     status.st_ctim.tv_nsec};
  return checksum_number(bytes_of(std::span<const int64_t>(facts)));
}

/// Of a file of `size` bytes, given a way to get that of each of its blocks.
uint64_t checksum_by_blocks(int64_t size,
                            const std::function<uint64_t(int64_t offset, int64_t length)>& of_block) {
  std::vector<uint64_t> blocks(std::max<int64_t>(divide_up(size, kBlockBytes), 1));
  const auto take = [&](size_t block) {
    const int64_t offset = static_cast<int64_t>(block) * kBlockBytes;
    blocks[block] = of_block(offset, std::min(kBlockBytes, size - offset));
  };
  if (size > kFewBytes) {
    in_parallel(blocks.size(), take);
  } else {
    for (size_t block = 0; block < blocks.size(); ++block) take(block);
  }
  return checksum_number(bytes_of(std::span<const uint64_t>(blocks)));
}

/// The files of one fingerprint. Its methods are safe on several threads.
class Files {
 public:
  Files(const fs::path& folder, std::span<const std::string> names, const FileCheck& check)
      : folder_(folder),
        handle_(::open(folder.empty() ? "." : folder.c_str(), O_PATH | O_CLOEXEC)),
        names_(names),
        check_(check) {}

  /// All zeros, with the problem noted, if the file is not there.
  struct stat status(size_t index) {
    struct stat status{};
    if (::fstatat(handle_.get(), names_[index].c_str(), &status, 0) != 0) {
      note(index, "cannot be read: " + error_text());
    } else if (!S_ISREG(status.st_mode)) {
      note(index, "is not a file");
    }
    return status;
  }

  uint64_t read(size_t index, int64_t size) {
    const UniqueFd file(::openat(handle_.get(), names_[index].c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file) note(index, "cannot be read: " + error_text());
    return checksum_by_blocks(
        size, [&](int64_t offset, int64_t length) { return read_block(index, file, offset, length); });
  }

  bool sound() const { return problems_.empty(); }

  [[noreturn]] void refuse() const {
    constexpr size_t kMostListed = 5;
    std::vector<std::string> lines;
    lines.reserve(problems_.size());
    for (const auto& [index, problem] : problems_) {
      lines.push_back(fmt::format("{} {}", (folder_ / names_[index]).native(), problem));
    }
    throw UsageError("{}. Replace or remove {}", some_of(lines, kMostListed, "; "),
                     lines.size() > 1 ? "them" : "it");
  }

 private:
  /// Through a buffer, since a mapping would count as the worker's memory.
  uint64_t read_block(size_t index, const UniqueFd& file, int64_t offset, int64_t length) {
    const auto buffer = std::make_unique_for_overwrite<char[]>(length);
    for (int64_t done = 0, count = 0; done < length; done += count) {
      count = ::pread(file.get(), buffer.get() + done, length - done, offset + done);
      if (count > 0) continue;
      note(index, count == 0 ? "shrank while it was read" : "cannot be read: " + error_text());
      return 0;
    }
    const std::string_view bytes(buffer.get(), length);
    if (offset == 0 && check_) note(index, check_(bytes));
    return checksum_number(bytes);
  }

  void note(size_t index, const std::string& problem) {
    if (problem.empty()) return;
    const std::scoped_lock lock(mutex_);
    problems_.try_emplace(index, problem);
  }

  const fs::path& folder_;
  UniqueFd handle_;
  std::span<const std::string> names_;
  const FileCheck& check_;
  std::mutex mutex_;
  std::map<size_t, std::string> problems_;
};

/// Finds a stamp at once where the list of files is as it was, and else by searching.
class CachedChecksums {
 public:
  explicit CachedChecksums(const std::vector<Entry>& entries) : entries_(entries) {}

  std::optional<uint64_t> checksum(size_t index, uint64_t stamp) {
    if (stamp == 0) return std::nullopt;
    if (index < entries_.size() && entries_[index].stamp == stamp) return entries_[index].checksum;
    std::call_once(sorting_, [&] { std::ranges::sort(sorted_ = entries_, {}, &Entry::stamp); });
    const auto found = std::ranges::lower_bound(sorted_, stamp, {}, &Entry::stamp);
    return found != sorted_.end() && found->stamp == stamp ? std::optional(found->checksum) : std::nullopt;
  }

 private:
  const std::vector<Entry>& entries_;
  std::once_flag sorting_;
  std::vector<Entry> sorted_;
};

std::vector<Entry> examine(Files& files, size_t count, const std::vector<Entry>& known) {
  CachedChecksums remembered(known);
  std::vector<Entry> entries(count);
  in_parallel(count, [&](size_t index) {
    const struct stat status = files.status(index);
    if (!S_ISREG(status.st_mode)) return;
    const uint64_t stamp =
        stamp_of(status, wall_seconds());  // Before the reading, so a change during it shows.
    const auto checksum = remembered.checksum(index, stamp);
    entries[index] = {stamp, checksum ? *checksum : files.read(index, status.st_size)};
  });
  if (!files.sound()) files.refuse();
  return entries;
}

std::vector<uint64_t> checksums_of(const std::vector<Entry>& entries) {
  std::vector<uint64_t> checksums(entries.size());
  std::ranges::transform(entries, checksums.begin(), &Entry::checksum);
  return checksums;
}

bool is_little(Files& files, size_t count) {
  int64_t bytes = 0;
  for (size_t index = 0; index < count && count <= kFewFiles; ++index) bytes += files.status(index).st_size;
  return count <= kFewFiles && bytes <= kFewBytes;
}

}  // namespace

std::vector<uint64_t> checksum_files(const fs::path& folder, std::span<const std::string> names,
                                     const FileCheck& check) {
  Files files(folder, names, check);
  if (is_little(files, names.size())) return checksums_of(examine(files, names.size(), {}));

  std::error_code ignored;
  const ChecksumCache cache(
      weakly_canonical(absolute(folder / (names.size() == 1 ? names[0] : ".")), ignored));
  uint64_t listing = 0;
  for (const std::string& name : names) listing = listing * 31 + checksum_number(name);
  if (cache.just_verified(listing)) return checksums_of(cache.entries());
  const double began = wall_seconds();
  const std::vector<Entry> entries = examine(files, names.size(), cache.entries());
  cache.store(entries, listing, began);
  return checksums_of(entries);
}

uint64_t checksum_contents(std::string_view bytes) {
  const auto of_block = [&](int64_t offset, int64_t length) {
    return checksum_number(bytes.substr(offset, length));
  };
  return checksum_by_blocks(std::ssize(bytes), of_block);
}

std::string fingerprint_of(std::span<const uint64_t> checksums) { return checksum(bytes_of(checksums)); }

std::string fingerprint_bytes(std::string_view bytes) {
  return fingerprint_of(std::array{checksum_contents(bytes)});
}

std::string fingerprint_file(const fs::path& path) {
  return fingerprint_of(checksum_files(path.parent_path(), std::array{path.filename().native()}));
}

}  // namespace dtrain::engine
