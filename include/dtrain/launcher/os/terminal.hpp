#pragma once

#include "dtrain/launcher/os/pipe.hpp"

namespace dtrain::os {

/// A pipe whose writer is a pseudo-terminal of the same size as `terminal`. It passes bytes unchanged.
/// A plain pipe if the system has no terminal to spare.
Pipe open_terminal_like(int terminal);

struct WindowSize {
  size_t rows = 24;
  size_t columns = 80;
};

/// The defaults above where the terminal does not say.
WindowSize window_size(int terminal);

void copy_window_size(int from, int to);

/// Whether it is a terminal that draws colours, and the user has not asked for none.
bool shows_colour(int fd);

/// How many of these there are: a controlling terminal, and a terminal on each standard stream.
/// The number drops when a terminal is closed, which tells that SIGHUP from one sent by hand.
int count_terminals();

}  // namespace dtrain::os
