#pragma once

// Parts travel between launchers as they are. A request is the line "SECRET COMMIT PART", and its answer a
// 64-bit size and that many bytes. A refusal closes the connection.

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "buffer.hpp"
#include "connection.hpp"
#include "messages.hpp"

namespace dtrain::state {

/// Serves this node's parts to the others, on threads of its own.
class PartServer {
 public:
  /// Returns null for a part that the node lacks. It is called on any thread.
  using Find = std::function<std::shared_ptr<Buffer>(const Commit&, const Part&)>;

  /// Throws Error.
  explicit PartServer(Find find);
  PartServer(const PartServer&) = delete;
  PartServer& operator=(const PartServer&) = delete;
  ~PartServer();

  uint16_t port() const { return port_; }
  const std::string& secret() const { return secret_; }

 private:
  void serve(int listener);
  void answer(Connection client);

  Find find_;
  std::string secret_;
  uint16_t port_ = 0;
  UniqueFd cancel_;
  std::vector<UniqueFd> listeners_;
  std::vector<std::jthread> threads_;
};

/// Fills a buffer that `take` gives for the part's size. Throws as Connection does.
std::shared_ptr<Buffer> fetch(const NodeInfo& node, const Commit& commit, const Part& part, int cancel,
                              const std::function<std::shared_ptr<Buffer>(uint64_t)>& take);

}  // namespace dtrain::state
