#pragma once

// Python's tracebacks and faulthandler's stacks, as text.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/common/channel.hpp"

namespace dtrain::report {

inline constexpr std::string_view kTracebackHeader = "Traceback (most recent call last):";

/// Whether the line joins two tracebacks of a chain, as "During handling of the above exception…" does.
bool links_tracebacks(std::string_view line);

/// Whether the line reads like "ValueError: corrupt shard" or "pkg.Timeout".
bool names_exception(std::string_view line);

/// Without the "[rank3]: " that PyTorch puts before the lines of a traceback.
std::string_view without_rank_prefix(std::string_view line);

/// The exception that a worker printed, if it is among the last things in `output`.
std::optional<channel::Exception> printed_exception(std::string_view output);

/// A dump of all threads, without the one that dtrain's probe runs.
std::string without_probe(std::string_view stack);

/// What the exceptions of a chain say, without the frames and their source code.
std::string chain_messages(std::string_view traceback);

/// Whether the path is Python's, an installed package's or dtrain's, rather than the user's own.
bool is_library_file(std::string_view path);

/// Up to `count` frames, as "train.py:88 in main" and outermost first. The user's own come before a
/// library's. Of a stack that is not Python's, its first lines.
std::vector<std::string> relevant_frames(std::string_view stack, size_t count);

}  // namespace dtrain::report
