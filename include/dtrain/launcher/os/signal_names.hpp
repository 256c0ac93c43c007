#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace dtrain::os {

/// "SIGSEGV", or "signal 40" for one without a name.
std::string signal_name(int signal);

/// The number of "SIGSEGV".
std::optional<int> signal_number(std::string_view name);

/// "Segmentation fault": the words that shells and Python use. Empty for a signal that ends no program.
std::string_view signal_words(int number);

/// The signal whose name or words appear in the text, or 0.
int signal_named_in(std::string_view text);

}  // namespace dtrain::os
