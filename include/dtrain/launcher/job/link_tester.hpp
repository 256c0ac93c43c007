#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include <boost/asio/ip/tcp.hpp>

#include "dtrain/launcher/os/listener.hpp"

namespace dtrain::job {

/// A node's end of rendezvous::LinkTest. Its port is open for as long as it lives.
///
/// A link works if it carries several full packets one way and a byte back, which a path that drops only
/// large packets does not.
class LinkTester {
 public:
  explicit LinkTester(boost::asio::io_context& io);

  /// 0 if none could be opened.
  uint16_t port() const { return port_; }
  /// Calls back, within rendezvous::kLinkSeconds, with which of the addresses were reached.
  void test(const std::vector<std::string>& addresses, std::function<void(std::vector<bool>)> on_tested);

 private:
  struct Exchange {
    boost::asio::ip::tcp::socket socket;
    std::string bytes;
  };
  void answer(boost::asio::ip::tcp::socket socket);
  void try_link(size_t index, const boost::asio::ip::tcp::endpoint& address);
  void conclude();

  boost::asio::io_context& io_;
  uint16_t port_ = 0;
  std::optional<os::Listener> listener_;
  std::list<Exchange> exchanges_;
  std::vector<bool> reached_;
  size_t pending_ = 0;
  std::function<void(std::vector<bool>)> on_tested_;
  os::Timer timer_;
  os::Lifetime lifetime_;
};

}  // namespace dtrain::job
