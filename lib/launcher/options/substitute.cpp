#include "dtrain/launcher/options/substitute.hpp"

#include "dtrain/common/text.hpp"

namespace dtrain::options {
namespace {

bool is_identifier(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

}  // namespace

std::string substitute(std::string_view text, const std::map<std::string_view, std::string>& values) {
  std::string result;
  while (const auto parts = split_once(text, '$')) {
    result += parts->first;
    text = parts->second;
    const bool braced = text.starts_with('{');
    const std::string_view rest = text.substr(braced ? 1 : 0);
    const std::string_view name =
        rest.substr(0, std::ranges::find_if_not(rest, is_identifier) - rest.begin());
    const auto value = values.find(name);
    if (value != values.end() && (!braced || rest.substr(name.size()).starts_with('}'))) {
      result += value->second;
      text.remove_prefix(name.size() + (braced ? 2 : 0));
    } else {
      result += '$';
      if (text.starts_with('$')) text.remove_prefix(1);
    }
  }
  return result.append(text);
}

}  // namespace dtrain::options
