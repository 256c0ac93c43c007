#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain::os {

struct Pipe {
  UniqueFd reader;
  UniqueFd writer;
};

/// These throw Error. Writing to a socket whose reader has gone need not raise SIGPIPE.
Pipe open_pipe();
Pipe open_socket_pair();

/// Appends all that comes from `source` to a file, in a process that outlives this one. The file does not
/// grow past `limit` bytes.
void copy_in_background(UniqueFd source, const std::filesystem::path& file, std::optional<uint64_t> limit);

/// Opens /dev/null on any closed standard stream, so that no other file takes its number.
void fill_standard_streams();

}  // namespace dtrain::os
