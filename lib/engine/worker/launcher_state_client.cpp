// The engine's end of dtrain/common/kept_state.hpp. Rank 0's own part is the whole state, and the rest are
// empty, unless each has its own pieces.

#include <fcntl.h>
#include <poll.h>

#include <array>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/kept_state.hpp"
#include "dtrain/common/lines.hpp"
#include "dtrain/common/unix_socket.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/train/state_client.hpp"
#include "launcher_channel.hpp"

namespace dtrain::engine {
namespace {

constexpr int kCheckMs = 5;
/// By which a pause is overstated, to space out commits that are needed only if all workers die at once.
constexpr double kRegroupWeight = 5;

bool write_into(const std::string& path, const EncodedFile& file) {
  const UniqueFd buffer(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
  return buffer && std::ranges::all_of(file.parts(),
                                       [&](std::string_view part) { return write_all(buffer.get(), part); });
}

class LauncherStateClient : public StateClient {
 public:
  LauncherStateClient(UniqueFd socket, const Watch& watch, int rank, double weight)
      : socket_(std::move(socket)), watch_(watch), weight_(weight) {
    send(state::Open{.protocol = state::kProtocol, .rank = rank, .quiet = true});
  }

  std::optional<TensorFile> restore() override {
    const auto opened = receive<state::Opened>(/*wait=*/true);
    due_ = receive<state::Due>(/*wait=*/true);  // So that the first step is kept.
    TensorFile all;
    for (const std::string& path : opened ? opened->parts : std::vector<std::string>()) {
      TensorFile file = TensorFile::parse(map_file(path));
      all.tensors.merge(file.tensors);
      all.metadata.merge(file.metadata);
    }
    return all.tensors.empty() ? std::nullopt : std::optional(std::move(all));
  }

  bool is_due(int64_t step) override {
    if (!due_) due_ = receive<state::Due>(/*wait=*/false);
    return due_ && step >= due_->step;
  }

  void commit(int64_t step, const std::function<TensorFile()>& snapshot) override {
    const double start = monotonic_seconds();
    const TensorFile whole = snapshot();
    if (!last_) exempt_ = masks_in(whole);
    const EncodedFile own(whole, /*sealed=*/false);
    const EncodedFile shared({}, /*sealed=*/false);
    send(state::Offer{step, own.size(), shared.size(),
                      last_ ? (start - last_->time) / static_cast<double>(step - last_->step) : 0});
    const auto buffers = receive<state::Buffers>(/*wait=*/true);
    if (buffers && !buffers->own.empty()) {
      if (!write_into(buffers->own, own) || !write_into(buffers->shared, shared)) socket_ = {};
      send(state::Copied{.seconds = weight_ * (monotonic_seconds() - start), .exempt = exempt_});
    }
    due_.reset();
    last_ = {step, monotonic_seconds()};
  }

 private:
  struct Moment {
    int64_t step;
    double time;
  };

  static std::set<std::string> masks_in(const TensorFile& file) {
    std::set<std::string> names;
    for (const auto& [name, tensor] : file.tensors) {
      if (!tensor.sum().isfinite().item<bool>() && !is_spoilt(file, name)) names.insert(name);
    }
    return names;
  }

  void send(const state::Up& message) {
    if (socket_) write_all(socket_.get(), state::encode(message));
  }

  /// The next message of that type. Nothing if it has not come, or never will.
  template <typename Message>
  std::optional<Message> receive(bool wait) {
    while (socket_) {
      if (const auto line = unread_.take_line()) {
        const state::Down message = state::decode_down(*line);
        if (const auto* wanted = std::get_if<Message>(&message)) return *wanted;
      } else if (pollfd ready{socket_.get(), POLLIN, 0}; ::poll(&ready, 1, wait ? kCheckMs : 0) > 0) {
        std::array<char, 4096> block;
        const ssize_t count = ::read(socket_.get(), block.data(), block.size());
        if (count <= 0) socket_ = {};
        unread_.append({block.data(), static_cast<size_t>(std::max<ssize_t>(count, 0))});
      } else if (wait) {
        watch_.check();
      } else {
        break;
      }
    }
    return std::nullopt;
  }

  UniqueFd socket_;
  const Watch& watch_;
  double weight_;
  LineBuffer unread_;
  std::optional<state::Due> due_;
  std::optional<Moment> last_;  ///< The end of the last commit.
  std::set<std::string> exempt_;
};

}  // namespace

std::unique_ptr<StateClient> LauncherChannel::open_state_client(int rank, bool regroup) {
  if (!connected() || variable(channel::kRegroupVariable) != "1") return nullptr;
  return std::make_unique<LauncherStateClient>(connect_unix("@" + variable(state::kAddressVariable)), watch_,
                                               rank, regroup ? kRegroupWeight : 1);
}

}  // namespace dtrain::engine
