#include "dtrain/launcher/job/network_driver.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/common/overloaded.hpp"
#include "dtrain/launcher/job/endings_file.hpp"
#include "etcd_client.hpp"
#include "port.hpp"
#include "service.hpp"

namespace dtrain::job {
namespace {

using namespace rendezvous;
using boost::asio::ip::tcp;

constexpr double kConnectSeconds = 3;

store::Access access_for(const Settings& settings) {
  const bool is_private = settings.rules.max_nodes == 1 && !settings.open_store;
  return is_private ? store::Access::kOwnUser : store::Access::kAnyone;
}

}  // namespace

NetworkDriver::NetworkDriver(boost::asio::io_context& io, Settings settings,
                             std::function<CoordinatorLink&()> link)
    : io_(io),
      settings_(std::move(settings)),
      link_(std::move(link)),
      service_(std::make_unique<Service>(io, settings_.token, access_for(settings_),
                                         Service::Handlers{[this](const NodeId& node, Up message) {
                                                             link_().receive_from(node, std::move(message));
                                                           },
                                                           [this] { return link_().coordinator(); }})),
      names_(io),
      record_(io) {
  if (settings_.backend == Backend::kEtcd) {
    etcd_ = std::make_shared<EtcdClient>(
        settings_.endpoints, fmt::format("{}/{}/", settings_.etcd_prefix, settings_.rules.job_id));
  }
}

NetworkDriver::~NetworkDriver() = default;

NetworkDriver::Call::Call(boost::asio::io_context& io) : socket(io), timer(io) {}

void NetworkDriver::perform(NetworkAction action) {
  std::visit(
      Overloaded{
          [&](Dial& order) { dial(order); },
          [&](Send& order) {
            if (const auto call = calls_.find(order.connection); call != calls_.end()) {
              call->second.connection->send(std::make_shared<const std::string>(encode(order.message)));
            }
          },
          [&](Close& order) { calls_.erase(order.connection); },
          [&](Listen& order) { listen(order); },
          [&](StopListening&) { service_->stop_listening(); },
          [&](ResetStore&) {
            service_->reset_store();
            local_ = remote_ = {boost::asio::ip::address_v4::loopback(), port_};
          },
          [&](Delivery& delivery) { service_->deliver(std::move(delivery)); },
          [&](EtcdCall& call) {
            record_.ask([etcd = etcd_, call = std::move(call)] { return etcd->make(call); },
                        [this](const EtcdReply& reply) { link_().on_etcd(reply); });
          },
          [&](ReadEndings&) {
            record_.ask(load_endings,
                        [this](std::string endings) { link_().on_endings(std::move(endings)); });
          },
          [&](WriteEnding& order) {
            record_.run([ending = std::move(order.ending)] { save_ending(ending); });
            record_.then([this] { link_().on_ending_written(); });
          },
      },
      action);
}

void NetworkDriver::close() {
  calls_.clear();
  service_->close();
}

Route NetworkDriver::route(const Start& start) const {
  // A node on the coordinator's host may have come in by loopback, which is no use to the others.
  const std::string& outside =
      start.coordinator_address.empty() ? service_->outside_address() : start.coordinator_address;
  const bool inside = local_.address().is_loopback() && !outside.empty();
  Route route{.store = {inside ? outside : remote_.address().to_string(), remote_.port()},
              .own_host = inside ? outside : local_.address().to_string()};
  if (settings_.backend == Backend::kStatic) route.store.host = settings_.endpoints.front().host;
  if (settings_.rules.max_nodes > 1) {
    boost::system::error_code not_numeric;
    const std::string& own = settings_.local_address.empty() ? route.own_host : settings_.local_address;
    const os::Address address = boost::asio::ip::make_address(own, not_numeric);
    if (!not_numeric) {
      route.own_host = own;
      route.interface = os::interface_of(address).value_or("");
    }
  }
  return route;
}

void NetworkDriver::resolve(const std::string& host, std::function<void(Addresses)> on_resolved) {
  if (os::is_numeric(host)) {
    os::post(io_, [host, on_resolved = std::move(on_resolved)] { on_resolved(os::resolve(host)); });
  } else {
    names_.ask([host] { return os::resolve(host); }, std::move(on_resolved));
  }
}

void NetworkDriver::dial(const Dial& order) {
  const ConnectionId id = order.connection;
  const os::Endpoint endpoint = os::parse_endpoint(order.address, 0).value_or(settings_.endpoints.front());
  const Call& call = calls_.try_emplace(id, io_).first->second;
  resolve(endpoint.host, call.lifetime.guard([this, id, port = endpoint.port](const Addresses& addresses) {
    if (addresses.empty()) return on_closed(id, Closure::kBroken, "the name does not resolve");
    connect(id, {addresses[dials_++ % addresses.size()], port});
  }));
}

void NetworkDriver::connect(ConnectionId id, const tcp::endpoint& address) {
  Call& call = calls_.at(id);
  call.timer.set(kConnectSeconds, [this, id] { on_closed(id, Closure::kBroken, "no answer"); });
  call.socket.async_connect(address, call.lifetime.guard([this, id](boost::system::error_code error) {
    if (!error) return greet(id);
    const bool refused = error == boost::asio::error::connection_refused;
    on_closed(id, refused ? Closure::kNoListener : Closure::kBroken, error.message());
  }));
}

void NetworkDriver::greet(ConnectionId id) {
  Call& call = calls_.at(id);
  call.timer.cancel();
  call.connection = std::make_unique<ControlConnection>(io_, std::move(call.socket),
                                                        ControlConnection::End::kNode, settings_.token);
  const auto on_open = [this, id, &connection = *call.connection] {
    connection.beat_by(settings_.rules);
    link_().on_open(id);
  };
  call.connection->start(
      {.on_open = on_open,
       .on_line = [this, id](std::string_view line) { on_line(id, line); },
       .on_silence = [this, id](bool silent) { link_().on_silence(id, silent); },
       .on_close = [this, id](Closure closure, const std::string& reason) { on_closed(id, closure, reason); },
       .on_echo = [this, id](double sent) { link_().on_echo(id, sent); }});
}

void NetworkDriver::on_line(ConnectionId id, std::string_view line) {
  std::optional<Down> message = decode_down(line);
  if (!message) return;
  ControlConnection& connection = *calls_.at(id).connection;
  if (const auto* welcome = std::get_if<Welcome>(&*message)) {
    settings_.rules = welcome->rules;
    connection.beat_by(settings_.rules);
  } else if (std::holds_alternative<Start>(*message) && id == link_().connection()) {
    local_ = connection.local();
    remote_ = connection.remote();
  } else if (auto* refused = std::get_if<Refused>(&*message);
             refused && os::is_local(connection.remote().address())) {
    refused->holder = os::port_holder(connection.remote().port());
  }
  link_().receive(id, std::move(*message));
}

void NetworkDriver::on_closed(ConnectionId id, Closure closure, const std::string& reason) {
  link_().on_closed(id, closure, reason);
  calls_.erase(id);
}

void NetworkDriver::listen(const Listen& order) {
  const auto open = [this, order](const Addresses& resolved) {
    CoordinatorLink::Listening result{.at_endpoint = settings_.backend != Backend::kEtcd &&
                                                     owns_endpoint(settings_, resolved)};
    try {
      auto acceptors = result.at_endpoint || !order.only_at_endpoint ? open_port(io_, settings_, resolved)
                                                                     : std::vector<tcp::acceptor>();
      if (!acceptors.empty()) result.port = port_ = acceptors.front().local_endpoint().port();
      service_->listen(std::move(acceptors));
    } catch (const Error& error) {
      result.mistake = error.what();
    }
    link_().on_listening(result);
  };
  // In a static job of several nodes the rank says who hosts, whatever the name means here.
  const bool by_rank = settings_.backend == Backend::kStatic && settings_.rules.max_nodes > 1;
  if (by_rank || settings_.backend == Backend::kEtcd) return os::post(io_, [open] { open({}); });
  resolve(settings_.endpoints.front().host, open);
}

}  // namespace dtrain::job
