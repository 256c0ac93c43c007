#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "dtrain/common/files.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/config/identity.hpp"

namespace dtrain::engine {

/// runs/NAME-HASH, by the settings that define the training. Throws UsageError.
std::filesystem::path default_output(const std::string& name, const Identity& identity);

/// How a job differs from the one whose output the folder is, in the keys that `matters`. Empty if it does
/// not, or if the folder is no job's.
std::string differences_from_output(const std::filesystem::path& folder, const Identity& identity,
                                    const std::function<bool(const std::string& key)>& matters);

/// Throws UsageError if the job could not use the folder, which need not exist yet. Leaves nothing behind.
void check_output(const std::filesystem::path& folder, const Identity& identity);
/// Throws UsageError if the folder's disk has no room for a checkpoint of that size.
void require_room(const std::filesystem::path& folder, uint64_t bytes);

/// Throws PermanentError for an errno value that a restart would meet again, such as a full disk's, and else
/// Error.
[[noreturn]] void throw_write_error(int error, const std::string& what);

/// The right to write a job's output folder, which one worker holds at a time.
///
/// The holder has a claim: a hidden folder with a locked file in it. Every change to the output is a rename
/// out of the claim or into it. A later attempt of the same launch takes over by removing the claim, so a
/// worker that was frozen, and wakes, can change nothing.
class OutputFolder {
 public:
  /// Throws UsageError if the folder belongs to another job, or another launch is using it.
  /// An empty `launch` is a launch of its own.
  OutputFolder(std::filesystem::path folder, const Identity& identity, std::string launch, int attempt);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  const std::filesystem::path& path() const { return folder_; }
  /// Whether it was last written in a format whose fingerprints did not cover all the data.
  bool took_data_on_trust() const { return took_data_on_trust_; }

  /// Creates or replaces a file, whole or not at all. Returns it, open for adding to. Throws Error.
  UniqueFd write(const std::filesystem::path& name, std::span<const std::string_view> parts,
                 Survives survives) const;
  UniqueFd write(const std::filesystem::path& name, std::string_view contents, Survives survives) const {
    return write(name, {&contents, 1}, survives);
  }
  void remove(const std::filesystem::path& name) const;

 private:
  void take_over(const std::string& launch, int attempt) const;
  void release() const;

  std::filesystem::path folder_;
  std::filesystem::path claim_;
  UniqueFd lock_;
  bool took_data_on_trust_ = false;
};

}  // namespace dtrain::engine
