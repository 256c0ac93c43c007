#include "dtrain/launcher/os/endpoint.hpp"

#include <fmt/format.h>

#include "dtrain/common/text.hpp"

namespace dtrain::os {

std::string Endpoint::text() const {
  return !host.contains(':') ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::optional<Endpoint> parse_endpoint(std::string_view text, std::optional<uint16_t> default_port) {
  std::string_view host = trim(text);
  std::optional<uint16_t> port = default_port;
  const bool bracketed = host.starts_with('[');
  if (bracketed ? !host.ends_with(']') : std::ranges::count(host, ':') == 1) {
    const size_t colon = host.rfind(':');
    port = parse_number<uint16_t>(host.substr(colon + 1));
    host = host.substr(0, colon);
  }
  if (bracketed && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) || std::string_view(".-_:%").contains(letter);
  };
  if (!port || host.empty() || !std::ranges::all_of(host, allowed)) return std::nullopt;
  return Endpoint{std::string(host), *port};
}

}  // namespace dtrain::os
