#include "dtrain/common/error.hpp"
#include "dtrain/launcher/job/finder.hpp"
#include "dtrain/launcher/os/background.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "etcd_election.hpp"

namespace dtrain::job {
namespace {

constexpr double kCommitRetrySeconds = 0.25;

/// A result, or why etcd gave none.
template <typename T>
struct Reply {
  std::optional<T> value;
  std::string problem;
};

/// Runs the election's blocking calls off the event loop. An outage of etcd only delays them: the
/// coordinator stays until it sees that another has its seat.
class EtcdFinder : public Finder {
 public:
  EtcdFinder(boost::asio::io_context& io, const Settings& settings, std::function<void()> on_deposed)
      : io_(io),
        settings_(settings),
        election_(std::make_shared<EtcdElection>(settings)),
        on_deposed_(std::move(on_deposed)),
        calls_(io),
        renew_timer_(io),
        commit_timer_(io) {}

  void find(Search search, std::function<void(Finding)> on_found) override {
    // The port is part of the candidacy, so it is opened before the result is known.
    auto finding =
        std::make_shared<Finding>(Finding{.acceptors = os::listen_tcp(io_, addresses_to_serve(), 0)});
    const auto stand = [port = finding->acceptors.front().local_endpoint().port(),
                        search](EtcdElection& election) {
      EtcdElection::Result result = election.stand(port, search.last_refused);
      auto addresses = result.won ? std::vector<os::Address>() : os::resolve(result.coordinator.host);
      return std::pair(std::move(result), std::move(addresses));
    };
    ask(stand, [this, finding, on_found = std::move(on_found)](const auto& reply) {
      if (reply.value && reply.value->first.won) {
        finding->ledger = {reply.value->first.past,
                           [this](auto& past, const auto& done) { commit(past, done); }};
        renew_later();
      } else {
        finding->acceptors.clear();
        finding->problem = reply.value ? "its name does not resolve" : reply.problem;
        for (const os::Address& address : reply.value ? reply.value->second : std::vector<os::Address>()) {
          finding->addresses.emplace_back(address, reply.value->first.coordinator.port);
        }
      }
      on_found(std::move(*finding));
    });
  }

  std::string where() const override { return fmt::format("etcd://{}", settings_.endpoints.front().text()); }

  void resign(bool job_over, const std::function<void()>& on_done) override {
    end_term();
    ask(
        [job_over](EtcdElection& election) {
          election.resign(job_over);
          return true;
        },
        [on_done](const auto&) { on_done(); });
  }

 private:
  /// If etcd is reached by loopback, so is the address that this launcher advertises.
  std::vector<os::Address> addresses_to_serve() const {
    const auto loopback = [](const os::Endpoint& endpoint) { return os::names_loopback(endpoint.host); };
    if (!settings_.local_address.empty() || !std::ranges::all_of(settings_.endpoints, loopback)) return {};
    std::vector<os::Address> addresses{boost::asio::ip::address_v4::loopback()};
    if (os::is_local(boost::asio::ip::address_v6::loopback())) {
      addresses.emplace_back(boost::asio::ip::address_v6::loopback());
    }
    return addresses;
  }

  template <typename Work, typename Callback>
  void ask(const Work& work, Callback callback) {
    using Result = Reply<decltype(work(*election_))>;
    const auto guarded = [election = election_, work]() -> Result {
      try {
        return {.value = work(*election)};
      } catch (const std::exception& error) {
        return {.problem = error.what()};
      }
    };
    calls_.ask(guarded, std::move(callback));
  }

  void renew_later() {
    renew_timer_.set(settings_.etcd_lease_seconds / 4, [this] {
      ask([](EtcdElection& election) { return election.renew(); },
          term_.guard([this](const Reply<bool>& reply) {
            if (reply.value == false) return step_down();
            note_outage(reply.problem);
            renew_later();
          }));
    });
  }

  void commit(const rendezvous::Past& past, const std::function<void()>& on_stored) {
    ask([past](EtcdElection& election) { return election.commit(past); },
        term_.guard([this, past, on_stored](const Reply<bool>& reply) {
          if (reply.value == true) return on_stored();
          // If another has the seat, the next renewal finds out and ends these tries.
          commit_timer_.set(kCommitRetrySeconds, [this, past, on_stored] { commit(past, on_stored); });
        }));
  }

  void note_outage(const std::string& problem) {
    if (std::exchange(in_outage_, !problem.empty()) == !problem.empty()) return;
    if (problem.empty()) {
      log::info("etcd is back");
    } else {
      log::warning("{}. The workers keep running, but no attempt can start until it is back.", problem);
    }
  }

  void step_down() {
    log::warning("another launcher has been elected coordinator");
    end_term();
    on_deposed_();
  }

  void end_term() {
    term_.renew();
    renew_timer_.cancel();
    commit_timer_.cancel();
  }

  boost::asio::io_context& io_;
  Settings settings_;
  std::shared_ptr<EtcdElection> election_;
  std::function<void()> on_deposed_;
  os::Background calls_;
  os::Timer renew_timer_;
  os::Timer commit_timer_;
  os::Lifetime term_;
  bool in_outage_ = false;
};

}  // namespace

std::unique_ptr<Finder> make_etcd_finder(boost::asio::io_context& io, const Settings& settings,
                                         std::function<void()> on_deposed) {
  return std::make_unique<EtcdFinder>(io, settings, std::move(on_deposed));
}

}  // namespace dtrain::job
