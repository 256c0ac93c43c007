#pragma once

#include <map>
#include <string>
#include <string_view>

namespace dtrain::options {

/// Replaces $name and ${name} for the given names, and $$ with $, as Python's Template.safe_substitute does.
std::string substitute(std::string_view text, const std::map<std::string_view, std::string>& values);

}  // namespace dtrain::options
