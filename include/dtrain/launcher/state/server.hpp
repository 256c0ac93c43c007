#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dtrain/common/kept_state.hpp"
#include "dtrain/launcher/os/background.hpp"
#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/os/private_listener.hpp"

namespace dtrain::state {

/// This node's part in an attempt.
struct Membership {
  std::string launch;
  int attempt = 0;
  int node = 0;
  int nodes = 0;
  int first_rank = 0;
  int workers = 0;
  int world_size = 0;
  os::Endpoint store;
  std::string own_host;
};

class CommitCache;

/// Keeps the state that this node's workers commit, from one attempt to the next.
///
/// It does nothing until they connect. All work is then done off the event loop.
class Server {
 public:
  /// Throws Error.
  explicit Server(boost::asio::io_context& io);
  ~Server();

  const std::string& address() const { return listener_.address(); }
  /// The workers of any earlier attempt are gone.
  void begin(Membership membership);
  /// The job is over for this node. Calls back once the folder has the latest state.
  void finish(std::function<void()> on_finished);

 private:
  void accept(UniqueFd socket);

  boost::asio::io_context& io_;
  os::PrivateListener listener_;
  os::Timer waiting_timer_;
  Membership membership_;
  std::vector<UniqueFd> workers_;
  bool all_connected_ = false;
  std::shared_ptr<CommitCache> cache_;
  std::shared_ptr<UniqueFd> cancel_;  ///< Of the latest session.
  std::unique_ptr<os::Background> thread_;
  os::Timer cancel_timer_;
};

}  // namespace dtrain::state
