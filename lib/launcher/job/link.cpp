#include "dtrain/launcher/job/link.hpp"

#include <cmath>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/report/text.hpp"

namespace dtrain::job {
namespace {

using boost::asio::ip::tcp;
using Closure = ControlConnection::Closure;

constexpr double kDialSeconds = 3;
constexpr double kFirstRetrySeconds = 0.005;
constexpr double kLongestRetrySeconds = 0.25;
constexpr double kNoticeSeconds = 2;

}  // namespace

Link::Link(boost::asio::io_context& io, Settings settings, rendezvous::Join join, Handlers handlers)
    : io_(io),
      settings_(std::move(settings)),
      join_(std::move(join)),
      handlers_(std::move(handlers)),
      dialing_(io),
      retry_timer_(io),
      notice_timer_(io),
      give_up_timer_(io) {
  const auto on_deposed = [this] {
    service_.reset();
    go_down();
    lose_coordinator();
  };
  finder_ = settings_.backend == Backend::kEtcd ? make_etcd_finder(io, settings_, on_deposed)
                                                : make_address_finder(io, settings_);
  go_down();
}

void Link::send(rendezvous::Up message) {
  if (service_) {
    service_->receive_local(std::move(message));
  } else if (connection_) {
    connection_->send(std::make_shared<const std::string>(encode(message)));
  }
}

Route Link::route(const rendezvous::Start& start) const {
  // A node on the coordinator's host may have come in by loopback, which is no use to the others.
  const bool inside = local_.address().is_loopback() && !start.coordinator_address.empty();
  std::string own = inside ? start.coordinator_address : local_.address().to_string();
  if (!settings_.local_address.empty()) own = settings_.local_address;

  Route route{.store = {inside ? start.coordinator_address : remote_.address().to_string(), remote_.port()}};
  if (settings_.backend == Backend::kStatic) route.store.host = settings_.endpoints.front().host;
  if (settings_.rules.max_nodes > 1) {
    boost::system::error_code not_numeric;
    const os::Address address = boost::asio::ip::make_address(own, not_numeric);
    if (!not_numeric) route.interface = os::interface_of(address).value_or("");
  }
  return route;
}

void Link::close(std::function<void()> on_closed) {
  stop_searching();
  handlers_.on_message = [](const rendezvous::Down&) {};
  connection_.reset();
  replaced_.reset();
  if (!service_) return on_closed();
  service_->when_deserted([this, on_closed = std::move(on_closed)] {
    const bool job_over = service_->job_over();
    service_.reset();
    finder_->resign(job_over, on_closed);
  });
}

void Link::search() {
  finder_->find(search_, searching_.guard([this](Finding finding) { on_found(std::move(finding)); }));
}

void Link::on_found(Finding finding) {
  search_.last_refused = false;
  if (finding.hopeless) return fail(finding.problem, /*refused=*/true);
  if (!finding.acceptors.empty()) return host(std::move(finding));
  if (finding.addresses.empty()) return retry(finding.problem);
  dial(finding.addresses[tries_ % finding.addresses.size()]);
}

void Link::host(Finding finding) {
  lose_coordinator();
  local_ =
      remote_ = {boost::asio::ip::address_v4::loopback(), finding.acceptors.front().local_endpoint().port()};
  Service::LocalNode local{join_.node, [this](rendezvous::Down message) { on_message(std::move(message)); }};
  service_ = std::make_unique<Service>(io_, std::move(finding.acceptors), settings_.token, std::move(local),
                                       std::move(finding.ledger));
  send(join_);
}

void Link::dial(const tcp::endpoint& address) {
  dialing_ = tcp::socket(io_);
  retry_timer_.set(kDialSeconds, [this] { dialing_ = tcp::socket(io_); });
  dialing_.async_connect(address, searching_.guard([this](boost::system::error_code error) {
    retry_timer_.cancel();
    if (!error) return greet();
    search_.last_refused = error == boost::asio::error::connection_refused;
    retry(error == boost::asio::error::operation_aborted ? "no answer" : error.message());
    if (search_.last_refused) lose_coordinator();
  }));
}

void Link::greet() {
  candidate_ = std::make_unique<ControlConnection>(io_, std::move(dialing_), ControlConnection::End::kNode,
                                                   settings_.token);
  const ControlConnection* self = candidate_.get();
  const auto on_open = [this] {
    if (connection_ && !replaced_) replaced_ = std::move(connection_);
    connection_ = std::move(candidate_);
    local_ = connection_->local();
    remote_ = connection_->remote();
    connection_->expect_within(settings_.rules.silence);
    send(join_);
  };
  const auto on_close = [this, self](Closure closure, const std::string& reason) {
    if (self == replaced_.get()) return replaced_.reset();
    if (closure == Closure::kRefused) return on_message(rendezvous::Refused{reason});
    (self == candidate_.get() ? candidate_ : connection_).reset();
    if (up_) return go_down();
    if (!candidate_) retry(reason);
  };
  // What an old connection still delivers is out of order with the new one, which repeats it all anyway.
  const auto if_current = [this, self](auto handler) {
    return [this, self, handler](auto argument) {
      if (self == connection_.get()) (this->*handler)(argument);
    };
  };
  candidate_->start({on_open, if_current(&Link::on_line), if_current(&Link::on_silence), on_close});
}

void Link::retry(const std::string& problem) {
  problem_ = problem;
  searching_.renew();
  const double delay =
      std::min(kFirstRetrySeconds * std::pow(1.5, static_cast<double>(tries_++)), kLongestRetrySeconds);
  retry_timer_.set(delay, [this] { search(); });
}

void Link::lose_coordinator() {
  connection_.reset();
  replaced_.reset();
  if (!std::exchange(coordinator_, {}).empty()) handlers_.on_coordinator_lost();
}

void Link::on_line(std::string_view line) {
  if (auto message = rendezvous::decode_down(line)) on_message(std::move(*message));
}

void Link::on_message(rendezvous::Down message) {
  if (const auto* refused = std::get_if<rendezvous::Refused>(&message)) {
    const bool on_this_host = !service_ && os::is_local(remote_.address());
    const std::string holder =
        on_this_host ? fmt::format(", which is {}", os::port_holder(remote_.port())) : "";
    return fail(fmt::format("cannot join the coordinator at {}{}: {}", where(), holder, refused->reason),
                true);
  }
  if (const auto* handover = std::get_if<rendezvous::Handover>(&message)) {
    log::info("the coordinator's node has left; {}",
              handover->successor.empty() ? "waiting for it to return" : "another takes over");
    if (!handover->address.empty()) finder_->follow(handover->address);
    coordinator_.clear();
    connection_.reset();
    return go_down();
  }
  if (const auto* welcome = std::get_if<rendezvous::Welcome>(&message)) {
    settings_.rules = welcome->rules;
    search_.may_host = !welcome->own_process;  // Its port is its own, should it come back.
    if (connection_) connection_->expect_within(settings_.rules.silence);
    replaced_.reset();
    const std::string before = std::exchange(coordinator_, welcome->coordinator);
    if (!before.empty() && before != coordinator_) handlers_.on_coordinator_lost();
    come_up();
  }
  handlers_.on_message(std::move(message));
}

void Link::on_silence(bool silent) {
  if (!silent) {
    if (!coordinator_.empty() && !replaced_) come_up();
    return;
  }
  if (!up_) return retry("no answer");
  log::warning("the coordinator at {} is not answering. The workers keep running; it has {} to return.",
               where(), duration_text(settings_.rules.join_timeout));
  go_down();
}

void Link::come_up() {
  if (!up_ && ever_up_ && !service_) log::info("in touch with the coordinator at {}", where());
  up_ = ever_up_ = true;
  stop_searching();
}

void Link::go_down() {
  if (std::exchange(up_, false)) handlers_.on_outage();
  tries_ = 0;
  problem_ = "no answer";
  const std::string patience = duration_text(settings_.rules.join_timeout);
  notice_timer_.set(kNoticeSeconds, [this, patience] {
    if (coordinator_.empty()) {
      log::info("waiting up to {} for the coordinator at {}: {}", patience, where(), problem_);
    }
  });
  give_up_timer_.set(settings_.rules.join_timeout, [this, patience] {
    fail(fmt::format(
             "gave up after {} on the coordinator at {}: {}. Check that its node is up and the port open.",
             patience, where(), problem_),
         /*refused=*/false);
  });
  search();
}

void Link::stop_searching() {
  searching_.renew();
  dialing_ = tcp::socket(io_);
  candidate_.reset();
  for (os::Timer* timer : {&retry_timer_, &notice_timer_, &give_up_timer_}) timer->cancel();
}

void Link::fail(const std::string& reason, bool refused) {
  up_ = false;
  stop_searching();
  connection_.reset();
  handlers_.on_failure(reason, refused);
}

}  // namespace dtrain::job
