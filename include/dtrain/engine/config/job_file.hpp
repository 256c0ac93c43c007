#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "dtrain/engine/config/document.hpp"
#include "dtrain/engine/config/options.hpp"
#include "dtrain/engine/config/settings.hpp"

namespace dtrain::engine {

/// Where a job comes from.
struct JobSource {
  /// Throws UsageError if the file cannot be read.
  static JobSource read(std::filesystem::path path, std::vector<std::string> overrides = {});

  std::filesystem::path path;
  std::string text;
  std::vector<std::string> overrides;
};

/// A job file with its overrides, and the record of what components have made of it.
class JobFile {
 public:
  /// Throws UsageError if the file cannot be parsed.
  explicit JobFile(const JobSource& source);
  JobFile(const JobFile&) = delete;
  JobFile& operator=(const JobFile&) = delete;

  Options root() { return {*this, &root_, "", 1}; }

  bool uses_python() const { return root_.uses_python(); }

  /// Throws one UsageError with every mistake, keys that nobody asked for included.
  void check();

  /// The values that components have read, in a normal form.
  const Settings& settings() const { return settings_; }
  const std::set<std::string>& notes() const { return notes_; }

 private:
  friend class Options;

  struct Section {
    const Node* node = nullptr;
    std::set<std::string> asked;
    bool abandoned = false;
  };

  std::string advice_for(const std::string& key, const Section& section) const;

  std::filesystem::path path_;
  Node root_;
  std::map<std::string, Section> sections_;
  std::set<std::pair<int, std::string>> mistakes_;  ///< By line.
  std::set<std::string> notes_;
  Settings settings_;
};

}  // namespace dtrain::engine
