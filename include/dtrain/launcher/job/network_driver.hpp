#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "dtrain/launcher/job/route.hpp"
#include "dtrain/launcher/job/settings.hpp"
#include "dtrain/launcher/os/background.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/os/timer.hpp"

namespace dtrain::job {

class ControlConnection;
class EtcdClient;
class Service;

/// Carries out a rendezvous::CoordinatorLink's actions with sockets, etcd and files, and tells it what came
/// of them. It decides nothing.
class NetworkDriver {
 public:
  /// `link` is called for each event, and must see to it that the link is then advanced.
  NetworkDriver(boost::asio::io_context& io, Settings settings,
                std::function<rendezvous::CoordinatorLink&()> link);

  ~NetworkDriver();

  void perform(rendezvous::NetworkAction action);
  /// Drops every connection and the port, which tells the other nodes that this one has gone.
  void close();
  /// For the attempt that has just been ordered.
  Route route(const rendezvous::Start& start) const;

 private:
  using Addresses = std::vector<os::Address>;
  /// A connection that the link has dialled: first a socket, and then what speaks over it.
  struct Call {
    explicit Call(boost::asio::io_context& io);
    boost::asio::ip::tcp::socket socket;
    os::Timer timer;
    std::unique_ptr<ControlConnection> connection;
    os::Lifetime lifetime;
  };

  void resolve(const std::string& host, std::function<void(Addresses)> on_resolved);
  void dial(const rendezvous::Dial& order);
  void connect(rendezvous::ConnectionId id, const boost::asio::ip::tcp::endpoint& address);
  void greet(rendezvous::ConnectionId id);
  void on_line(rendezvous::ConnectionId id, std::string_view line);
  void on_closed(rendezvous::ConnectionId id, rendezvous::Closure closure, const std::string& reason);
  void listen(const rendezvous::Listen& order);

  boost::asio::io_context& io_;
  Settings settings_;
  std::function<rendezvous::CoordinatorLink&()> link_;
  std::unique_ptr<Service> service_;
  std::map<rendezvous::ConnectionId, Call> calls_;
  size_t dials_ = 0;
  uint16_t port_ = 0;

  /// The ends of the connection that brought the latest Start; loopback where that was given here.
  boost::asio::ip::tcp::endpoint local_;
  boost::asio::ip::tcp::endpoint remote_;

  std::shared_ptr<EtcdClient> etcd_;
  os::Background names_;
  os::Background record_;  ///< For etcd, or the file of endings.
};

}  // namespace dtrain::job
