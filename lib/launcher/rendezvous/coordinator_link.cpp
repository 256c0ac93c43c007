// A link that has found its coordinator, loses it, and closes. The search is in link_search.cpp.

#include "dtrain/launcher/rendezvous/coordinator_link.hpp"

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"

namespace dtrain::rendezvous {
namespace {

using Level = Say::Level;

constexpr double kAnnounceSeconds = 0.25;
/// For a port that something else has taken, which should not be pestered.
constexpr double kSlowAnnounceSeconds = 30;
/// Long enough for the others to get over a call that is not answered, and to look at etcd again.
constexpr double kYieldSeconds = 10;

}  // namespace

CoordinatorLink::CoordinatorLink(Outbox& out, Node& node, Setup setup)
    : out_(out),
      node_(node),
      setup_(std::move(setup)),
      endings_(std::move(setup_.endings)),
      down_since_(out.now) {
  if (setup_.backend == Backend::kEtcd) election_.emplace(out, node.id(), setup_.etcd_lease_seconds);
}

bool CoordinatorLink::advance() {
  if (state_ == State::kClosed) return false;
  if (election_) election_->advance();
  bool told = exchange_messages();
  if (node_.done() || (node_.verdict() && state_ == State::kSearching && !host_)) close();
  if (state_ == State::kSearching && !host_) {
    search();
    told = told || host_ || node_.verdict();
  }
  if (host_ && rival_address_ && !host_->coordinator().finished()) announce();
  if (host_ && !host_->coordinator().finished()) check_successor();
  return told;
}

bool CoordinatorLink::exchange_messages() {
  for (Up& message : node_.take_messages()) {
    if (host_) {
      host_->coordinator().receive(node_.id(), std::move(message), out_.now);
    } else if (current_.id != 0) {
      out_.add(Send{current_.id, std::move(message)});
    }
  }
  if (!host_) return false;
  std::vector<Down> own = host_->advance();
  // A successor on this host needs the port, and the nodes that are connected have all they need.
  const auto dismisses = [](const Down& message) { return std::holds_alternative<Verdict>(message); };
  if (std::ranges::any_of(own, dismisses)) stop_listening();
  const bool renewed = out_.now >= known_.lease_until && out_.now < host_->lease_until();
  known_.lease_until = host_->lease_until();
  node_.set_lease(known_.lease_until);
  for (Down& message : own) on_message(std::move(message));
  return renewed || !own.empty();
}

void CoordinatorLink::on_open(ConnectionId connection) {
  if (connection == successor_check_) {
    out_.add(Close{connection});
    if (host_) host_->coordinator().reject_successor(checked_successor_);
  }
  if (connection == announcement_) {
    if (host_) out_.add(Send{connection, Announce{node_.rules().job_id, host_->term(), node_.job().address}});
    out_.add(Close{std::exchange(announcement_, 0)});
    next_announcement_ = out_.now + kAnnounceSeconds;
    // An endpoint may get a new launcher at any time. A deposed coordinator needs telling only once.
    if (election_) rival_address_.reset();
  }
  if (connection != dialled_.id) return;
  // What the old connection still delivers is out of order with the new one, which repeats it all anyway.
  if (replaced_.id == 0) std::swap(replaced_, current_);
  drop(current_);
  current_ = std::exchange(dialled_, {});
  node_.take_messages();
  Join join = node_.join();
  join.listens = listening_.has_value();
  out_.add(Send{current_.id, std::move(join)});
}

void CoordinatorLink::receive(ConnectionId connection, Down message) {
  if (connection == current_.id) on_message(std::move(message));
}

void CoordinatorLink::on_echo(ConnectionId connection, double sent) {
  if (connection != current_.id) return;
  current_.echoed = sent;
  if (!current_.welcomed) return;
  known_.lease_until = sent + node_.rules().lease_seconds();
  node_.set_lease(known_.lease_until);
}

void CoordinatorLink::on_silence(ConnectionId connection, bool silent) {
  if (connection != current_.id || state_ >= State::kClosing) return;
  if (!silent) {
    if (current_.welcomed) come_up();
  } else if (state_ == State::kSearching) {
    retry("no answer");
  } else {
    const bool suspends = node_.update().can_shrink && node_.start() != nullptr;
    out_.say(
        Level::kWarning,
        fmt::format("the coordinator at {} is not answering. The workers {}; it has {} to return.",
                    where(known_.address),
                    suspends ? "are suspended, since the job may be going on without them" : "keep running",
                    duration_text(node_.rules().join_timeout)));
    go_down();
  }
}

void CoordinatorLink::on_closed(ConnectionId connection, Closure closure, const std::string& reason) {
  if (connection == successor_check_ && host_ && closure != Closure::kNoListener) {
    host_->coordinator().reject_successor(checked_successor_);
  }
  if (connection == announcement_) {
    announcement_ = 0;
    next_announcement_ = out_.now + (closure >= Closure::kForeign ? kSlowAnnounceSeconds : kAnnounceSeconds);
    if (election_ && closure != Closure::kBroken) rival_address_.reset();
  }
  if (connection == replaced_.id) replaced_ = {};
  if (connection != current_.id && connection != dialled_.id) return;
  const Connection closed = std::exchange(connection == current_.id ? current_ : dialled_, {});
  if (state_ >= State::kClosing) return;
  if (closure == Closure::kIncompatible) {
    return on_refused(closed.address, ": " + reason);
  }
  if (state_ == State::kConnected) {
    // The coordinator may have seen the same, and evicts a node at once for it. Only dialling again tells.
    node_.set_lease(-kNever);
    go_down();
    // The network of a node that is being taken away may not last long enough to refuse a call.
    if (closure == Closure::kByPeer && node_.update().leaving) on_coordinator_died(Loss::kSudden);
    return;
  }
  if (closure == Closure::kNoListener) {
    if (closed.address == known_.address) on_coordinator_died(Loss::kSudden);
    if (election_ && closed.address == election_->view().holder()) stale_lock_ = election_->view().lock;
    if (closed.address == referral_ && node_.job().attempts == 0) referral_.reset();
  }
  if (!closed.welcomed) retry(reason);
}

void CoordinatorLink::on_message(Down message) {
  if (state_ >= State::kClosing) return;
  if (const auto* refused = std::get_if<Refused>(&message)) {
    const std::string holder = refused->holder.empty() ? "" : ", which is " + refused->holder;
    return on_refused(std::string(current_.address), fmt::format("{}: {}", holder, refused->reason));
  }
  if (auto* handover = std::get_if<Handover>(&message)) return on_handover(std::move(*handover));
  const auto* welcome = std::get_if<Welcome>(&message);
  if (welcome == nullptr) return node_.receive(std::move(message));

  // With etcd, the new coordinator can say whether this node is superseded, so the loss need not.
  if (known_.id != welcome->coordinator) {
    lose_coordinator(Loss::kReplaced, election_ || out_.now >= known_.lease_until);
  }
  drop(replaced_);
  current_.welcomed = !host_;
  known_ = {.id = welcome->coordinator,
            .address = current_.address,
            .own_address = welcome->address,
            .own_process = welcome->own_process,
            .lock = election_ && election_->view().holder() == current_.address ? election_->view().lock : "",
            .lease_until = host_ ? host_->lease_until() : current_.echoed + welcome->rules.lease_seconds()};
  referral_.reset();
  inherits_until_ = -kNever;
  if (election_ && !host_) stop_listening();
  node_.receive(std::move(message));
  node_.set_lease(known_.lease_until);
  come_up();
}

void CoordinatorLink::on_refused(const std::string& address, const std::string& reason) {
  // Another job may have the port where this one only might have gone, and that is no word on this one.
  if (!election_ && node_.job().attempts > 0 &&
      referral_.value_or(known_.id.empty() ? "" : known_.address) != address) {
    drop(current_);
    return retry("another job has its port");
  }
  fail(fmt::format("cannot join the coordinator at {}{}", where(address), reason), /*refused=*/true);
}

void CoordinatorLink::on_handover(Handover handover) {
  const bool from_ours = host_ || current_.welcomed || current_.address == known_.address;
  if (node_.verdict()) return;
  const bool was_host = host_ != nullptr;
  if (was_host) {
    if (host_->coordinator().yielded()) {
      out_.say(Level::kWarning, "too many nodes are out of reach; leaving the coordinator's lock to them");
      stands_from_ = out_.now + kYieldSeconds;
      yielded_in_ = node_.job().attempts;
    }
    host_.reset();
    rival_address_.reset();
    if (election_) election_->resign();
    known_.lease_until = -kNever;
  }
  const bool was_welcomed = current_.welcomed;
  drop(current_);
  if (state_ == State::kConnected) {
    if (handover.in_order) {
      const bool followed = election_ || node_.update().successor;
      out_.say(Level::kInfo, fmt::format("the coordinator's node has left; {}",
                                         followed ? "another takes over" : "waiting for it to return"));
    }
    go_down();
  } else {
    retry("it has no coordinator yet");
  }
  if (handover.in_order && was_welcomed) return on_coordinator_died(Loss::kAnnounced);
  if (was_welcomed) stale_lock_ = known_.lock;
  if (from_ours) {
    lose_coordinator(was_host ? Loss::kAnnounced : Loss::kSudden, /*in_doubt=*/true,
                     std::move(handover.cause));
  }
  if (was_host && !handover.address.empty()) {
    out_.say(Level::kInfo, fmt::format("the job has its coordinator at {}", handover.address));
  }
  if (!handover.address.empty()) referral_ = std::move(handover.address);
}

/// Its process is known to have ended, or to be about to.
void CoordinatorLink::on_coordinator_died(Loss loss) {
  if (known_.id.empty()) return;
  known_.dead = true;
  stale_lock_ = known_.lock;
  // Within the lease, the coordinator has neither evicted this node nor named another successor, and has not
  // ended the job, since it would have stayed to say so.
  const bool in_lease = out_.now < known_.lease_until;
  const std::optional<std::string>& successor = node_.update().successor;
  if (successor) referral_ = successor->empty() ? known_.address : *successor;
  // Replacements look at the endpoint, so a launcher that holds its port coordinates the wait for them.
  const bool named = successor ? *successor == known_.own_address : !election_ && listening_;
  if (in_lease && named) inherits_until_ = known_.lease_until;
  lose_coordinator(loss, /*in_doubt=*/!in_lease);
  if (named) tries_ = 0;
}

void CoordinatorLink::lose_coordinator(Loss loss, bool in_doubt, std::optional<report::Cause> cause) {
  if (std::exchange(known_.id, {}).empty()) return;
  if (loss != Loss::kAnnounced) {
    out_.say(Level::kWarning, fmt::format("lost the coordinator at {}", where(known_.address)));
  }
  if (current_.welcomed) drop(current_);
  drop(replaced_);
  down_since_ = out_.now;
  node_.lose_coordinator(where(known_.address), in_doubt, std::move(cause));
  // Every node that had the same news comes to this, and a coordinator would as well.
  if (loss != Loss::kReplaced && !node_.job().can_go_on(node_.rules())) node_.end_job_alone(in_doubt);
}

void CoordinatorLink::come_up() {
  if (state_ == State::kSearching && std::exchange(was_up_, true) && !host_) {
    out_.say(Level::kInfo, fmt::format("in touch with the coordinator at {}", where(known_.address)));
  }
  state_ = State::kConnected;
  drop(dialled_);
  ++round_;
  node_.set_connected(true);
}

void CoordinatorLink::go_down() {
  state_ = State::kSearching;
  node_.set_connected(false);
  down_since_ = out_.now;
  told_of_wait_ = false;
  tries_ = 0;
  problem_ = "no answer";
  next_step(Step::kPause, 0);
}

void CoordinatorLink::drop(Connection& connection) {
  if (connection.id != 0) out_.add(Close{connection.id});
  connection = {};
}

void CoordinatorLink::stop_listening() {
  if (std::exchange(listening_, std::nullopt)) out_.add(StopListening{});
}

void CoordinatorLink::fail(const std::string& reason, bool refused) {
  const int before_start = refused ? 2 : 1;
  const int exit_code = node_.job().attempts > 0 ? kNodeLostExitCode : before_start;
  node_.set_connected(false);
  node_.give_up({report::Outcome::kFailed, exit_code, reason}, /*superseded=*/refused);
}

void CoordinatorLink::receive_from(const NodeId& node, Up message) {
  if (host_) return host_->coordinator().receive(node, std::move(message), out_.now);
  if (const auto* rival = std::get_if<Announce>(&message)) {
    // A coordinator that has stepped down may have no other way to learn of the next.
    if (state_ != State::kSearching || rival->job_id != node_.rules().job_id) return;
    referral_ = rival->address;
    if (dialled_.id == 0 && current_.id == 0) next_step(Step::kPause, 0);
  } else if (std::holds_alternative<Join>(message)) {
    out_.add(Delivery{{node}, Handover{.address = state_ == State::kConnected ? known_.address : ""}});
  }
}

void CoordinatorLink::on_ending_written() {
  if (host_) host_->on_ending_written();
  closing_calls_ = 0;
}

/// Tells a coordinator that may be at the rival's address that this one has the job.
void CoordinatorLink::announce() {
  if (!out_.reached(next_announcement_)) return;
  announcement_ = ++last_connection_;
  out_.add(Dial{announcement_, *rival_address_});
  next_announcement_ = kNever;
}

/// A successor's port is fit if a call to it is refused: it is then neither taken nor behind a firewall.
void CoordinatorLink::check_successor() {
  const std::string successor = node_.update().successor.value_or("");
  if (successor.empty() || std::exchange(checked_successor_, successor) == successor) return;
  if (successor_check_ != 0) out_.add(Close{successor_check_});
  successor_check_ = ++last_connection_;
  out_.add(Dial{successor_check_, checked_successor_});
}

void CoordinatorLink::close() {
  if (state_ != State::kClosing) {
    state_ = State::kClosing;
    ++round_;
    node_.set_connected(false);
    drop(dialled_);
  }
  if (!node_.done()) return;
  drop(current_);
  drop(replaced_);
  // A coordinator that has not finished when its node exits is given up, as if the launcher had been killed.
  if (host_ && host_->coordinator().finished() && !host_->done() && !node_.in_a_hurry()) return;
  if (!election_ && node_.unrecorded() && close_deadline_ == kNever) {
    close_deadline_ = out_.now + kWriteSeconds;
    closing_calls_ = 1;
    out_.add(WriteEnding{*node_.unrecorded()});
  }
  if (election_ && close_deadline_ == kNever) {
    close_deadline_ = out_.now + setup_.etcd_lease_seconds;
    closing_calls_ = node_.unrecorded() ? 2 : 1;
    if (node_.unrecorded()) election_->end(*node_.unrecorded(), [this](auto) { --closing_calls_; });
    election_->resign([this] { --closing_calls_; });
  }
  if (closing_calls_ == 0 || node_.in_a_hurry() || out_.reached(close_deadline_)) state_ = State::kClosed;
}

std::string CoordinatorLink::where(const std::string& address) const {
  return address.empty() ? setup_.endpoint : address;
}

}  // namespace dtrain::rendezvous
