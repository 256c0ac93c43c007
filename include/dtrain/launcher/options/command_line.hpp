#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/options/flags.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::options {

/// The words after `dtrain launch`, split by torchrun's rules, which are those of Python's argparse.
class CommandLine {
 public:
  /// Takes defaults from PET_* variables. `more` are the flags of a command that takes those of `launch` too.
  /// Throws UsageError.
  CommandLine(std::span<const std::string> words, const os::Environment& environment,
              std::span<const Flag> more = {});

  /// By a flag's name, without dashes. A switch is either absent or empty.
  bool has(std::string_view flag) const { return values_.contains(flag); }
  std::optional<std::string> find(std::string_view flag) const;
  std::string text(std::string_view flag, std::string_view otherwise = "") const;
  int integer(std::string_view flag, int otherwise, int lowest, int highest) const;
  double seconds(std::string_view flag, double otherwise) const;

  /// Gives a flag a value if it has none. `source` names where that came from, for errors.
  void set_default(std::string_view flag, std::string value, std::string source);
  /// That source, or the variable that gave the flag its value; empty if the command line did.
  std::string source(std::string_view flag) const;
  void set(std::string_view flag, std::string value) { values_[std::string(flag)] = {std::move(value)}; }
  void remove(std::string_view flag) { values_.erase(std::string(flag)); }

  /// "--nnodes 3:2: " or "PET_NNODES=3:2: ", and then the complaint.
  UsageError error(std::string_view flag, std::string_view complaint) const;

  /// The script and its arguments. May be empty.
  const std::vector<std::string>& program() const { return program_; }
  /// Throws UsageError if it is.
  void require_program() const;

  /// Accelerate's flags with their values, which nothing else here sees.
  std::vector<std::string> take_accelerate_words() { return std::exchange(accelerate_words_, {}); }

  /// Words that parse to the same, for `launch`; or to the same flags with another program.
  std::vector<std::string> words() const { return words_with(program_); }
  std::vector<std::string> words_with(const std::vector<std::string>& program) const;

 private:
  struct Value {
    std::string text;
    std::string variable;  ///< Empty if it came from the command line.
  };

  size_t read_flag(std::span<const std::string> words);
  size_t read_letters(std::span<const std::string> words);
  void read_variables(const os::Environment& environment);

  std::vector<Flag> flags_;
  std::map<std::string, Value, std::less<>> values_;
  std::vector<std::string> accelerate_words_;
  std::vector<std::string> program_;
};

}  // namespace dtrain::options
