// Two clients' bytes, cut at places that the input picks, through the decoder and the key space.

#include <array>
#include <string>

#include "fuzz.hpp"
#include "launcher/store/key_space.hpp"

namespace dtrain::store {
namespace {

struct Peer {
  Client client;
  Decoder decoder;
  std::string unread;
};

void drain(Replies& replies) {
  std::array<std::string_view, 2> pieces;
  while (replies.size() > 0) {
    testing::require(replies.peek(pieces) > 0);
    replies.consume(std::string(pieces[0]).size());
  }
}

/// False if the server would close the connection.
bool receive(KeySpace& keys, Peer& peer, std::string_view bytes) {
  peer.unread += bytes;
  for (Request request;;) {
    const Decoded decoded = peer.decoder.decode(peer.unread, request);
    if (decoded == Decoded::kAmbiguous) peer.decoder.assume_delete();
    testing::require(decoded != Decoded::kIncomplete || peer.decoder.size() > peer.unread.size());
    if (decoded != Decoded::kRequest) return decoded != Decoded::kInvalid;
    if (!keys.execute(peer.client, request)) return false;
    peer.unread.erase(0, peer.decoder.size());
  }
}

void run(std::string_view input) {
  KeySpace keys(16384, [](Client&) {});
  std::array<Peer, 2> peers;
  while (!input.empty()) {
    const auto choice = static_cast<unsigned char>(input[0]);
    const std::string_view bytes = input.substr(1, choice >> 2U);
    input.remove_prefix(1 + bytes.size());
    Peer& peer = peers[choice & 1U];
    if (!receive(keys, peer, bytes)) {
      keys.cancel_wait(peer.client);
      peer = {};
    }
    if ((choice & 2U) != 0) drain(peer.client.replies);
  }
  for (Peer& peer : peers) drain(peer.client.replies);
  testing::require(keys.lingering_bytes() == 0);
}

}  // namespace
}  // namespace dtrain::store

void dtrain::testing::fuzz(std::string_view input) { store::run(input); }
