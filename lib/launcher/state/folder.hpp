#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>

#include "buffer.hpp"
#include "parts.hpp"

namespace dtrain::state {

using Parts = std::map<Part, std::shared_ptr<Buffer>>;

/// The user's folder: a subfolder for each commit, with a file for each part. Other files are left alone.
/// The nodes of a job may share it, or each have their own.
class Folder {
 public:
  /// Makes it if need be. Throws Error.
  explicit Folder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path file(const Commit& commit, const Part& part) const;
  std::set<Commit> commits() const;
  std::set<Part> parts(const Commit& commit) const;
  bool was_whole(const Commit& commit) const;

  /// Writes those that are neither there nor being written by another node. Throws Error.
  void write(const Commit& commit, const Parts& parts) const;
  /// Records that every part is written, and removes those of `known` that are older.
  void settle(const Commit& commit, const std::set<Commit>& known) const;

 private:
  std::filesystem::path path_;
};

}  // namespace dtrain::state
