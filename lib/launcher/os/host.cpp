#include "dtrain/launcher/os/host.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::os {

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const auto parts = split_once(*entry, '=')) environment.emplace(parts->first, parts->second);
  }
  return environment;
}

std::optional<std::string> lookup(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

std::string boot_id() {
  static const std::string kId(trim(read_file("/proc/sys/kernel/random/boot_id").value_or("")));
  return kId;
}

std::string host_name() {
  utsname names{};
  ::uname(&names);
  return names.nodename;
}

std::filesystem::path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::optional<std::filesystem::path> find_program(const std::string& name, std::string_view path) {
  if (name.contains('/')) return name;
  for (const std::string_view folder : split(path, ':')) {
    auto candidate = std::filesystem::path(folder.empty() ? "." : folder) / name;
    std::error_code ignored;
    if (::access(candidate.c_str(), X_OK) == 0 && is_regular_file(candidate, ignored)) return candidate;
  }
  return std::nullopt;
}

std::optional<std::filesystem::path> find_program(const std::string& name, const Environment& environment) {
  return find_program(name, search_path(environment));
}

std::string search_path(const Environment& environment) {
  return lookup(environment, "PATH").value_or("/usr/local/bin:/usr/bin:/bin");
}

ExecArguments::ExecArguments(std::vector<std::string> arguments, const Environment& environment)
    : strings_(std::move(arguments)), first_variable_(strings_.size() + 1) {
  for (const auto& [name, value] : environment) strings_.push_back(fmt::format("{}={}", name, value));
  for (std::string& text : strings_) pointers_.push_back(text.data());
  pointers_.insert(pointers_.begin() + static_cast<ptrdiff_t>(first_variable_) - 1, nullptr);
  pointers_.push_back(nullptr);
}

void ExecArguments::execute(const std::string& program) const {
  ::execve(program.c_str(), pointers_.data(), &pointers_[first_variable_]);
}

}  // namespace dtrain::os
