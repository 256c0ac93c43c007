// Lines from nodes, through the decoder into a coordinator. A line's first byte picks the node and what
// happens to it besides.

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "fuzz.hpp"

void dtrain::testing::fuzz(std::string_view input) {
  using namespace rendezvous;
  Coordinator coordinator({.id = "launch"}, 0);
  double now = 0;
  for (const std::string_view line : split(input, '\n')) {
    if (line.empty()) continue;
    const auto choice = static_cast<unsigned char>(line.front());
    const NodeId node = std::to_string(choice % 4);
    decode_down(line.substr(1));
    channel::decode_up(line.substr(1));
    if (auto message = decode_up(line.substr(1))) {
      if (auto* join = std::get_if<Join>(&*message)) join->node = node;
      coordinator.receive(node, std::move(*message), now);
    }
    if (choice / 4 == 0) coordinator.fell_silent(node, now);
    if (choice / 4 == 1) coordinator.disconnected(node, now);
    for (const Delivery& delivery : coordinator.advance(now += 1)) {
      require(decode_down(encode(delivery.message)).has_value());
    }
  }
}
