#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain::state {

/// A file without a name that holds one part. It is gone with the last process that has it open or mapped.
class Buffer {
 public:
  /// The bytes of a buffer. Kept only while in use, or the OOM killer would count them against the launcher.
  class Mapping {
   public:
    /// Throws Error.
    Mapping(int fd, size_t size, int protection);
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping();

    std::span<char> bytes() const { return bytes_; }
    std::string_view text() const { return {bytes_.data(), bytes_.size()}; }

   private:
    std::span<char> bytes_;
  };

  /// These take their room at once, so that no write can fail later. They throw Error.
  static std::shared_ptr<Buffer> in_memory(uint64_t capacity);
  static std::shared_ptr<Buffer> in_folder(const std::filesystem::path& folder, uint64_t capacity);
  /// A part that is already in a file.
  static std::shared_ptr<Buffer> of_file(const std::filesystem::path& file);

  Buffer(UniqueFd file, uint64_t capacity) : file_(std::move(file)), capacity_(capacity), size_(capacity) {}

  uint64_t capacity() const { return capacity_; }
  uint64_t size() const { return size_; }
  void resize(uint64_t size) { size_ = size; }

  /// By which a worker opens it.
  std::string path() const;
  Mapping read() const;
  Mapping write() const;

 private:
  UniqueFd file_;
  uint64_t capacity_;
  uint64_t size_;
};

}  // namespace dtrain::state
