#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "dtrain/launcher/job/finder.hpp"
#include "dtrain/launcher/job/service.hpp"
#include "dtrain/launcher/job/settings.hpp"

namespace dtrain::job {

/// What workers need to reach the store and each other.
struct Route {
  os::Endpoint store;
  std::string interface;  ///< The one that leads to the other nodes; empty in a job of one node.
};

/// A node's tie to its coordinator: finds it or hosts it, joins, and joins again after an outage.
class Link {
 public:
  struct Handlers {
    std::function<void(rendezvous::Down)> on_message;
    /// The link was up, and is no longer.
    std::function<void()> on_outage;
    /// The coordinator is surely gone. The link goes on looking for another.
    std::function<void()> on_coordinator_lost;
    /// The link has given up. `refused` tells a mistake in the settings from a lack of answers.
    std::function<void(const std::string& reason, bool refused)> on_failure;
  };

  Link(boost::asio::io_context& io, Settings settings, rendezvous::Join join, Handlers handlers);

  /// Lost if there is no coordinator to hear it. The node repeats what matters after a Welcome.
  void send(rendezvous::Up message);

  /// Whether the coordinator has welcomed this node and is being heard.
  bool up() const { return up_; }
  std::string where() const { return finder_->where(); }
  Route route(const rendezvous::Start& start) const;

  /// Stops looking, and calls back once no other node depends on this process.
  void close(std::function<void()> on_closed);

 private:
  void search();
  void on_found(Finding finding);
  void host(Finding finding);
  void dial(const boost::asio::ip::tcp::endpoint& address);
  void greet();
  void retry(const std::string& problem);
  void lose_coordinator();

  void on_line(std::string_view line);
  void on_message(rendezvous::Down message);
  void on_silence(bool silent);
  void come_up();
  void go_down();
  void stop_searching();
  void fail(const std::string& reason, bool refused);

  boost::asio::io_context& io_;
  Settings settings_;
  rendezvous::Join join_;
  Handlers handlers_;
  std::unique_ptr<Finder> finder_;
  Finder::Search search_;

  std::unique_ptr<Service> service_;
  std::unique_ptr<ControlConnection> connection_;
  /// The connection before, kept open until the coordinator has the new one: closing it would say "dead".
  std::unique_ptr<ControlConnection> replaced_;
  std::unique_ptr<ControlConnection> candidate_;
  boost::asio::ip::tcp::socket dialing_;
  boost::asio::ip::tcp::endpoint local_;
  boost::asio::ip::tcp::endpoint remote_;

  bool up_ = false;
  std::string coordinator_;  ///< The id of the last to welcome this node, unless it is known to be gone.
  bool ever_up_ = false;
  size_t tries_ = 0;
  std::string problem_;
  os::Timer retry_timer_;
  os::Timer notice_timer_;
  os::Timer give_up_timer_;
  os::Lifetime searching_;
};

}  // namespace dtrain::job
