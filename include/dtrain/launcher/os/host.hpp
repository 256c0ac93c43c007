#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtrain::os {

using Environment = std::map<std::string, std::string, std::less<>>;

/// This process's variables.
Environment current_environment();

/// A variable's value; nothing if it is unset or empty.
std::optional<std::string> lookup(const Environment& environment, std::string_view name);

std::string host_name();
/// Tells one start of a machine from the next. Its containers share it.
std::string boot_id();

/// The running program's file.
std::filesystem::path own_executable();

/// The executable file that a shell would run for `name`, given PATH's value.
std::optional<std::filesystem::path> find_program(const std::string& name, std::string_view path);

/// The same, on the environment's PATH.
std::optional<std::filesystem::path> find_program(const std::string& name, const Environment& environment);
std::string search_path(const Environment& environment);

/// Arguments and variables in the form that exec takes.
class ExecArguments {
 public:
  ExecArguments(std::vector<std::string> arguments, const Environment& environment);
  ExecArguments(const ExecArguments&) = delete;
  ExecArguments& operator=(const ExecArguments&) = delete;

  /// Allocates nothing, so it is safe after vfork. Returns only on failure, with errno set.
  void execute(const std::string& program) const;

 private:
  std::vector<std::string> strings_;
  std::vector<char*> pointers_;  ///< The arguments, a null, the variables, a null.
  size_t first_variable_;
};

}  // namespace dtrain::os
