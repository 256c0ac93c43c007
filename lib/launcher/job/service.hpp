#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "control_connection.hpp"
#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "dtrain/launcher/store/server.hpp"

namespace dtrain::job {

/// The coordinator's port: the store, and the connections of the nodes that have dialled it.
class Service {
 public:
  struct Handlers {
    std::function<void(const rendezvous::NodeId&, rendezvous::Up)> on_message;
    /// The coordinator that is to hear of a node's silence or end; null if there is none.
    std::function<rendezvous::Coordinator*()> coordinator;
  };
  Service(boost::asio::io_context& io, std::string token, store::Access access, Handlers handlers);

  void listen(std::vector<boost::asio::ip::tcp::acceptor> acceptors);
  void stop_listening() { store_.stop_listening(); }
  void close();
  void reset_store() { store_.reset(); }
  void deliver(rendezvous::Delivery delivery);

  /// The address of this host by which a node on another last came in; empty if none has.
  const std::string& outside_address() const { return outside_address_; }

 private:
  struct Peer {
    std::unique_ptr<ControlConnection> connection;
    rendezvous::NodeId node;  ///< Empty until it has joined.
  };
  using PeerHandle = std::list<Peer>::iterator;

  void accept(boost::asio::ip::tcp::socket socket, std::string received);
  void on_line(PeerHandle peer, std::string_view line);
  void on_join(PeerHandle peer, rendezvous::Join& join);
  void on_close(PeerHandle peer, rendezvous::Closure closure, const std::string& reason);
  void forget(PeerHandle peer);

  boost::asio::io_context& io_;
  std::string token_;
  Handlers handlers_;
  store::Server store_;
  std::list<Peer> peers_;
  std::unordered_map<rendezvous::NodeId, PeerHandle> joined_;
  std::string outside_address_;
};

}  // namespace dtrain::job
