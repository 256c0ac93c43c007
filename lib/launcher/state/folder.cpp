#include "folder.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"

namespace dtrain::state {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWholeMark = "whole";

template <typename Named>
std::set<Named> list(const fs::path& folder) {
  std::set<Named> found;
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    if (const auto named = Named::parse(entry->path().filename().native())) found.insert(*named);
  }
  return found;
}

}  // namespace

Folder::Folder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  create_directories(path_, error);
  if (!error && ::access(path_.c_str(), R_OK | W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) {
    throw Error("cannot keep state in {}: {}. Name a folder that can be written", path_.native(),
                error.message());
  }
}

fs::path Folder::file(const Commit& commit, const Part& part) const {
  return path_ / commit.name() / part.file_name();
}

std::set<Commit> Folder::commits() const { return list<Commit>(path_); }
std::set<Part> Folder::parts(const Commit& commit) const { return list<Part>(path_ / commit.name()); }

bool Folder::was_whole(const Commit& commit) const {
  return ::access((path_ / commit.name() / kWholeMark).c_str(), F_OK) == 0;
}

void Folder::write(const Commit& commit, const Parts& parts) const {
  std::error_code ignored;
  create_directories(path_ / commit.name(), ignored);
  for (const auto& [part, buffer] : parts) {
    const fs::path target = file(commit, part);
    if (exists(target, ignored)) continue;
    const Buffer::Mapping mapping = buffer->read();
    const std::string_view bytes = mapping.text();
    const bool written = !!replace_file(target, target.native() + ".draft", {&bytes, 1}, Survives::kPowerCut);
    if (!written && errno != EEXIST) throw Error("cannot write {}: {}", target.native(), error_text());
  }
}

void Folder::settle(const Commit& commit, const std::set<Commit>& known) const {
  const fs::path mark = path_ / commit.name() / kWholeMark;
  if (!was_whole(commit)) write_file_atomically(mark, "");
  std::error_code ignored;
  for (const Commit& old : known) {
    if (old.step >= commit.step) break;
    remove(path_ / old.name() / kWholeMark, ignored);  // First, so that a part of it is not taken for a loss.
    remove_all(path_ / old.name(), ignored);
  }
}

}  // namespace dtrain::state
