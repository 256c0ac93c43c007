#pragma once

#include <string>

namespace dtrain::engine {

/// Makes a fatal signal write "Fatal signal …" and the C++ stack to `fd`. Call it on the main thread.
void report_crashes_to(int fd);

/// Where that thread is now, innermost frame first; empty if it does not answer at once.
std::string main_thread_stack();

}  // namespace dtrain::engine
