#pragma once

#include <filesystem>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain::os {

struct Pipe {
  UniqueFd reader;
  UniqueFd writer;
};

/// Throws Error.
Pipe open_pipe();

/// Appends all that comes from `source` to a file, in a process that outlives this one.
void copy_in_background(UniqueFd source, const std::filesystem::path& file);

/// Opens /dev/null on any closed standard stream, so that no other file takes its number.
void fill_standard_streams();

}  // namespace dtrain::os
