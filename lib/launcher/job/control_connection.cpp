#include "control_connection.hpp"

#include <boost/hash2/sha2.hpp>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::job {
namespace {

using boost::asio::ip::tcp;

/// Raise it with any change that a launcher of another version would misread.
constexpr int kProtocol = 2;
constexpr size_t kHandshakeLineBytes = 1024;
constexpr size_t kLineBytes = 256 << 20;
constexpr double kHandshakeSeconds = 10;
constexpr int kBeatsToSilence = rendezvous::Rules::kBeatsToSilence;
constexpr size_t kLongestBeat = 32;

/// The node sends a Greeting and the coordinator answers with one. Then each sends a Proof, the node first.
struct Greeting {
  static constexpr auto kType = "greeting";
  int protocol = 0;
  std::string version;
  std::string nonce;
};
struct Proof {
  static constexpr auto kType = "proof";
  std::string mac;  ///< Empty from a coordinator that does not accept the node's.
};
DTRAIN_JSON(Greeting, protocol, version, nonce)
DTRAIN_JSON(Proof, mac)
using Handshake = std::variant<Greeting, Proof>;

tcp::endpoint unmapped(const tcp::endpoint& endpoint) {
  return {os::unmapped(endpoint.address()), endpoint.port()};
}

bool equal_in_constant_time(std::string_view left, std::string_view right) {
  size_t difference = left.size() ^ right.size();
  for (size_t at = 0; at < std::min(left.size(), right.size()); ++at) difference |= left[at] ^ right[at];
  return difference == 0;
}

}  // namespace

ControlConnection::ControlConnection(boost::asio::io_context& io, tcp::socket socket, End end,
                                     std::string token)
    : end_(end),
      token_(std::move(token)),
      own_nonce_(random_hex(32)),
      timer_(io),
      created_(monotonic_seconds()) {
  boost::system::error_code ignored;  // A socket that is already dead shows it on the first read.
  local_ = unmapped(socket.local_endpoint(ignored));
  remote_ = unmapped(socket.remote_endpoint(ignored));
  std::ignore = socket.set_option(tcp::no_delay(true), ignored);
  socket_ = std::make_shared<os::LineSocket>(io, UniqueFd(socket.release()), kHandshakeLineBytes);
}

void ControlConnection::start(Handlers handlers, std::string received) {
  handlers_ = std::move(handlers);
  timer_.set(kHandshakeSeconds,
             [this] { close(Closure::kForeign, "what listens there does not answer as dtrain does"); });
  if (end_ == End::kNode) {
    socket_->send(to_json_line(Handshake(Greeting{kProtocol, DTRAIN_VERSION, own_nonce_})));
  }
  const auto on_close = [this](int error) {
    const bool by_peer = error == 0 || error == ECONNRESET || error == EPIPE;
    close(by_peer ? Closure::kByPeer : Closure::kBroken,
          error == 0 ? "it closed the connection" : error_text(error));
  };
  socket_->start({[this](std::string_view line) { on_line(line); }, on_close}, std::move(received));
}

void ControlConnection::on_line(std::string_view line) {
  if (!open_) return shake_hands(line);
  const Handlers handlers = handlers_;
  const std::weak_ptr<os::LineSocket> socket = socket_;
  if (std::exchange(missed_beats_, 0) > kBeatsToSilence) handlers.on_silence(false);
  // The socket holds itself while it delivers; a second reference is ours, so we still exist.
  if (socket.use_count() <= 1) return;
  line.starts_with('{') ? handlers.on_line(line) : on_beat(line);
}

void ControlConnection::on_beat(std::string_view line) {
  if (end_ == End::kCoordinator) {
    last_beat_ = line.substr(0, kLongestBeat);
  } else if (const auto sent = parse_number<double>(line); sent && *sent <= monotonic_seconds()) {
    handlers_.on_echo(*sent);
  }
}

void ControlConnection::shake_hands(std::string_view line) {
  const auto message = from_json_line<Handshake>(line);
  if (!message || std::holds_alternative<Greeting>(*message) != peer_nonce_.empty()) {
    return close(Closure::kForeign, "what listens there is not dtrain");
  }
  const bool at_node = end_ == End::kNode;
  if (const auto* greeting = std::get_if<Greeting>(&*message)) {
    peer_nonce_ = greeting->nonce;
    if (!at_node) socket_->send(to_json_line(Handshake(Greeting{kProtocol, DTRAIN_VERSION, own_nonce_})));
    if (greeting->protocol != kProtocol) {
      return close(
          Closure::kIncompatible,
          fmt::format("it runs dtrain {} (protocol {}), which is incompatible with version {} (protocol {}) "
                      "here. Install the same version on all nodes.",
                      greeting->version, greeting->protocol, DTRAIN_VERSION, kProtocol));
    }
    if (at_node) socket_->send(to_json_line(Handshake(Proof{proof(End::kNode)})));
    return;
  }
  const bool proven =
      equal_in_constant_time(std::get<Proof>(*message).mac, proof(at_node ? End::kCoordinator : End::kNode));
  if (!at_node) socket_->send(to_json_line(Handshake(Proof{proven ? proof(End::kCoordinator) : ""})));
  if (proven) {
    open();
  } else {
    close(Closure::kIncompatible, "its DTRAIN_TOKEN differs from this node's. Set the same on all nodes.");
  }
}

std::string ControlConnection::proof(End of) const {
  const std::string text = of == end_
                               ? fmt::format("{} {} {}", static_cast<int>(of), own_nonce_, peer_nonce_)
                               : fmt::format("{} {} {}", static_cast<int>(of), peer_nonce_, own_nonce_);
  boost::hash2::hmac_sha2_256 mac(reinterpret_cast<const unsigned char*>(token_.data()), token_.size());
  mac.update(text.data(), text.size());
  return to_string(mac.result());
}

void ControlConnection::open() {
  open_ = true;
  timer_.cancel();
  socket_->set_line_limit(kLineBytes);
  const Handlers handlers = handlers_;
  const double created = created_;
  const bool at_node = end_ == End::kNode;
  handlers.on_open();
  if (at_node) handlers.on_echo(created);
}

void ControlConnection::beat_by(const rendezvous::Rules& rules) {
  beat_seconds_ = rules.beat_seconds();
  timer_.set(beat_seconds_, [this] { beat(); });
}

void ControlConnection::beat() {
  socket_->send(end_ == End::kNode ? fmt::format("{}\n", monotonic_seconds()) : last_beat_ + "\n");
  timer_.set(beat_seconds_, [this] { beat(); });
  if (missed_beats_++ != kBeatsToSilence) return;
  const auto on_silence = handlers_.on_silence;
  on_silence(true);
}

void ControlConnection::close(Closure closure, const std::string& reason) {
  timer_.cancel();
  const auto on_close = handlers_.on_close;
  on_close(closure, reason);
}

}  // namespace dtrain::job
