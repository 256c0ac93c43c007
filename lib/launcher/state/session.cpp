#include "session.hpp"

#include <algorithm>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/overloaded.hpp"
#include "exchange.hpp"
#include "part_check.hpp"

namespace dtrain::state {
namespace {

constexpr size_t kLineBytes = 16 << 20;

/// One worker, and its answer in the round at hand.
struct Client {
  enum class Answer { kAwaited, kCopying, kCopied, kMissed, kRefused };

  Connection connection;
  int rank = 0;
  Answer answer = Answer::kAwaited;
  bool final = false;  ///< Its answer stands for every later round.
  Timing timing;
  Copied copied;
  std::set<std::string> changed;
  Parts parts;

  bool has_answered() const { return answer > Answer::kCopying; }
  /// One that has made its final commit need not be there.
  void send(const Down& message) try { connection.write(encode(message)); } catch (const Disconnected&) {
    return;
  }
};

void include(Timing& most, const Timing& timing) {
  most = {std::max(most.step, timing.step), std::max(most.pause_seconds, timing.pause_seconds),
          std::max(most.background_seconds, timing.background_seconds),
          std::max(most.step_seconds, timing.step_seconds),
          std::max(most.restarts_per_second, timing.restarts_per_second)};
}

class Session {
 public:
  Session(CommitCache& cache, const Membership& membership, std::vector<UniqueFd> workers, int cancel)
      : cache_(cache), membership_(membership), cancel_(cancel), launch_(membership.launch.substr(0, 8)) {
    for (UniqueFd& socket : workers) clients_.push_back({Connection(std::move(socket), cancel)});
  }

  void run() {
    try {
      open();
    } catch (const Disconnected&) {
      throw;
    } catch (const Error& error) {
      for (Client& client : clients_) client.send(Opened{.error = error.what()});
      return;
    }
    Due due{.step = first_due_step(), .kept = kept_step()};
    while (const std::optional<Due> next = round(due)) due = *next;
  }

 private:
  int64_t kept_step() const { return cache_.kept() ? cache_.kept()->step : 0; }

  CommitCache::RankRange rank_range() const { return {membership_.first_rank, membership_.world_size}; }

  /// If the same nodes go on, what they restore is still kept and mirrored, and the schedule goes on from it.
  int64_t first_due_step() {
    Timing timing;
    bool is_held = kept_step() > 0;
    for (const NodeInfo& node_info : node_infos_) {
      include(timing, node_info.timing);
      is_held = is_held && node_info.timing.step == kept_step();
    }
    return is_held ? schedule_.next_step(CommitSchedule::Round::kKept, timing) : kept_step() + 1;
  }

  /// Returns the folder that the workers name.
  std::string read_opens() {
    std::set<std::string> folders;
    std::set<int> ranks;
    for (Client& client : clients_) {
      const Up message = decode_up(client.connection.read_line(kLineBytes));
      const auto* open = std::get_if<Open>(&message);
      if (open == nullptr || open->protocol != kProtocol) {
        throw Error("the installed dtrain package is of another release than the launcher. Install the same");
      }
      const int local = open->rank - membership_.first_rank;
      if (local < 0 || local >= membership_.workers || !ranks.insert(local).second) {
        throw Error("rank {} has made a second dtrain.State, or changed RANK. Make one in each", open->rank);
      }
      client.rank = open->rank;
      folders.insert(open->folder);
      quiet_ = open->quiet;
    }
    if (folders.size() == 1) return *folders.begin();
    throw Error("the ranks name different folders for their state, '{}' and '{}'. Give all the same",
                *folders.begin(), *folders.rbegin());
  }

  void open() {
    cache_.open(read_opens(), launch_);
    NodeInfo own{
        membership_.own_host,       0, "", membership_.first_rank, membership_.workers, cache_.holdings(),
        cache_.timing(rank_range())};
    own.timing.restarts_per_second = cache_.restarts_per_second();
    if (membership_.nodes > 1) {
      own.port = cache_.server().port();
      own.secret = cache_.server().secret();
    }
    Holdings holdings;
    for (const std::string& line : exchange_.emplace(membership_, cancel_).gather(encode(own))) {
      holdings.push_back(std::move(node_infos_.emplace_back(decode_node_info(line)).holdings));
    }
    const Choice choice = choose(holdings);
    if (choice.broken) tell_of_loss(choice);
    Opened opened = choice.commit ? restore(holdings, *choice.commit) : Opened{};
    cache_.keep_only(choice.commit);
    opened.workers = membership_.workers;
    for (Client& client : clients_) {
      opened.local_rank = client.rank - membership_.first_rank;
      client.send(opened);
    }
  }

  /// A commit that was under way when an attempt ended is no loss, unless it is all there is.
  void tell_of_loss(const Choice& choice) {
    const Commit& commit = choice.broken->commit;
    if (choice.broken->was_whole) {
      throw Error(
          "{} lacks {}. Bring that back, or the node that has it; or delete the folder to go on without",
          cache_.place_in_folder(commit), choice.missing);
    }
    if (choice.commit || commit.step == 1 || quiet_) return;
    cache_.say(log::Level::kWarning,
               fmt::format("training starts anew: no node has {} of the state of step {}", choice.missing,
                           commit.step));
  }

  Opened restore(const Holdings& holdings, const Commit& commit) {
    const bool from_memory =
        commit.tag.starts_with(launch_) && (cache_.in_memory(commit) || membership_.nodes > 1);
    Opened opened{.source = from_memory ? "the launcher's memory" : cache_.place_in_folder(commit)};
    for (const auto& [part, node] : sources(holdings, commit, membership_.node, membership_.first_rank,
                                            membership_.workers, membership_.world_size)) {
      restored_.push_back(node == membership_.node ? cache_.find(commit, part)
                                                   : copy_from(node, commit, part));
      opened.parts.push_back(restored_.back()->path());
    }
    cache_.say(quiet_ ? log::Level::kDebug : log::Level::kInfo,
               fmt::format("resuming after step {}, from {}", commit.step, opened.source));
    return opened;
  }

  std::shared_ptr<Buffer> copy_from(int node, const Commit& commit, const Part& part) try {
    auto buffer = fetch(node_infos_[node], commit, part, cancel_,
                        [&](uint64_t size) { return cache_.take(part, size); });
    cache_.hold(commit, part, buffer);
    return buffer;
  } catch (const Error& error) {
    throw Error("cannot fetch state from {}: {}",
                os::Endpoint{node_infos_[node].host, node_infos_[node].port}.text(), error.what());
  }

  /// Returns what is due next, or nothing if no worker has more to commit.
  std::optional<Due> round(const Due& due) {
    collect(due);
    restored_.clear();
    const double start = monotonic_seconds();
    Result all = gather(own_result());
    const Commit commit{all.timing.step, fmt::format("{}.{}", launch_, membership_.attempt)};
    last_step_ = commit.step;
    CommitSchedule::Round outcome =
        all.refused ? CommitSchedule::Round::kRefused : CommitSchedule::Round::kMissed;
    if (all.whole && !all.alike) {
      cache_.say(log::Level::kDebug, "the ranks' replicas differ, so each keeps its own");
      all.whole = alike_ = false;
    }
    if (all.whole) {
      outcome = CommitSchedule::Round::kKept;
      mirror(commit);
      all = gather(progress(all, start));
      cache_.keep_only(commit);
      cache_.note_timing(rank_range(), all.timing);
      cache_.say(log::Level::kDebug, fmt::format("kept the state of step {}", commit.step));
      if (all.wants_write && !all.writing && !all.final) cache_.write_kept();
      if (cache_.written() && cache_.written()->name() == all.written) cache_.settle(*cache_.written());
    } else {
      cache_.keep_only(cache_.kept());
    }
    if (all.final || (all.whole && std::ranges::any_of(clients_, &Client::final))) return std::nullopt;
    return Due{.step = schedule_.next_step(outcome, all.timing),
               .kept = kept_step(),
               .refused = all.refused,
               .alike = alike_};
  }

  void collect(Due due) {
    std::vector<Parts> last;
    for (Client& client : clients_) {
      if (client.final) continue;
      client.answer = Client::Answer::kAwaited;
      last.push_back(std::exchange(client.parts, {}));
      due.changed = std::exchange(client.changed, {});
      client.send(due);
    }
    // While the workers train, so that they need not wait for it.
    for (const Parts& parts : std::exchange(last, {})) {
      if (due.kept == last_step_) cache_.prepare(parts);
    }
    while (!std::ranges::all_of(clients_, &Client::has_answered)) {
      std::vector<Connection*> open;
      for (Client& client : clients_) {
        if (!client.final || !client.has_answered()) open.push_back(&client.connection);
      }
      Connection& ready = Connection::wait_for_any(open);
      const auto is_ready = [&](const Client& client) { return &client.connection == &ready; };
      receive(*std::ranges::find_if(clients_, is_ready));
    }
  }

  void receive(Client& client) {
    Up message = decode_up(client.connection.read_line(kLineBytes));
    std::visit(Overloaded{[&](const Offer& offer) { give_buffers(client, offer); },
                          [&](Copied& copied) {
                            client.answer = Client::Answer::kCopied;
                            client.timing.pause_seconds = copied.seconds;
                            client.timing.background_seconds = copied.background_seconds;
                            client.copied = std::move(copied);
                          },
                          [&](const Missed& missed) {
                            client.answer = Client::Answer::kMissed;
                            client.timing = {.step = missed.step, .step_seconds = missed.step_seconds};
                          },
                          [](const Open&) {}},
               message);
  }

  void give_buffers(Client& client, const Offer& offer) {
    client.timing = {.step = offer.step, .step_seconds = offer.step_seconds};
    client.final = offer.final;
    client.parts.clear();
    const Part own{false, client.rank, membership_.world_size};
    const Part shared{true, client.rank - membership_.first_rank, membership_.workers};
    try {
      client.parts[own] = cache_.take(own, offer.own_bytes);
      client.parts[shared] = cache_.take(shared, offer.shared_bytes);
      client.answer = Client::Answer::kCopying;
      client.send(Buffers{client.parts[own]->path(), client.parts[shared]->path()});
    } catch (const Error& error) {
      cache_.say(log::Level::kWarning, fmt::format("the state cannot be kept: {}", error.what()));
      client.answer = Client::Answer::kRefused;
      client.parts.clear();
      client.send(Buffers{});
    }
  }

  /// Whole parts are held at once: if the attempt ends here, the next may find that all nodes have theirs.
  Result own_result() {
    Result result{.whole = true,
                  .digest = clients_.front().copied.digest,
                  .final = std::ranges::all_of(clients_, &Client::final)};
    result.timing.restarts_per_second = cache_.restarts_per_second();
    for (const Client& client : clients_) include(result.timing, client.timing);
    for (const Client& client : clients_) {
      result.alike = result.alike && client.copied.digest == result.digest;
      result.refused = result.refused || client.answer == Client::Answer::kRefused;
      result.whole = result.whole && client.answer == Client::Answer::kCopied &&
                     client.timing.step == result.timing.step;
    }
    if (result.whole) {
      for (Client& client : clients_) check(client, result);
    }
    const Commit commit{result.timing.step, fmt::format("{}.{}", launch_, membership_.attempt)};
    for (const Client& client : clients_) {
      for (const auto& [part, buffer] : result.whole&& result.alike ? client.parts : Parts()) {
        cache_.hold(commit, part, buffer);
      }
    }
    return result;
  }

  void check(Client& client, Result& result) {
    for (const auto& [part, buffer] : client.parts) {
      BadTensors bad_tensors = check_part(buffer->read().text(), client.copied);
      if (bad_tensors.not_finite && !result.refused) {
        cache_.say(log::Level::kWarning,
                   fmt::format("{} is not finite, so the state of step {} stays the one that is kept",
                               *bad_tensors.not_finite, kept_step()));
        result.refused = true;
      }
      client.changed.merge(bad_tensors.changed);
    }
    if (!client.changed.empty()) {
      cache_.say(log::Level::kDebug, fmt::format("{} changed while it was copied", *client.changed.begin()));
    }
    result.whole = result.whole && !result.refused && client.changed.empty();
  }

  void mirror(const Commit& commit) try {
    if (membership_.nodes == 1 || !can_mirror_) return;
    const int before = (membership_.node + membership_.nodes - 1) % membership_.nodes;
    for (int local = 0; local < node_infos_[before].workers; ++local) {
      copy_from(before, commit, {false, node_infos_[before].first_rank + local, membership_.world_size});
    }
  } catch (const Error& error) {
    mirror_error_ = error.what();
    can_mirror_ = false;
  }

  /// `first` is what the round's first gather gave.
  Result progress(Result first, double start) {
    cache_.finish_older_write();
    first.timing.background_seconds += monotonic_seconds() - start;
    first.writing = cache_.writing();
    first.wants_write = cache_.wants_write();
    first.written = cache_.written() ? cache_.written()->name() : "";
    return first;
  }

  /// The results of all nodes in one.
  Result gather(const Result& own) {
    Result all = own;
    for (const std::string& line : exchange_->gather(encode(own))) {
      const Result other = decode_result(line);
      include(all.timing, other.timing);
      all.whole = all.whole && other.whole && other.timing.step == own.timing.step;
      all.refused = all.refused || other.refused;
      all.alike = all.alike && other.alike && other.digest == own.digest;
      all.final = all.final && other.final;
      all.wants_write = all.wants_write || other.wants_write;
      all.writing = all.writing || other.writing;
      if (other.written != own.written) all.written.clear();
    }
    // The other node is still there, so it was not the end of the attempt that broke the copy.
    if (!mirror_error_.empty()) {
      cache_.say(log::Level::kWarning,
                 fmt::format("{}. Its state will not outlive that node.", std::exchange(mirror_error_, "")));
    }
    return all;
  }

  CommitCache& cache_;
  const Membership& membership_;
  int cancel_;
  std::string launch_;
  std::vector<Client> clients_;
  std::optional<Exchange> exchange_;
  std::vector<NodeInfo> node_infos_;
  std::vector<std::shared_ptr<Buffer>> restored_;  ///< Open until the workers have read them.
  CommitSchedule schedule_;
  int64_t last_step_ = 0;  ///< Of the last round.
  bool quiet_ = false;
  bool alike_ = true;
  bool can_mirror_ = true;
  std::string mirror_error_;
};

}  // namespace

void run_session(CommitCache& cache, const Membership& membership, std::vector<UniqueFd> workers,
                 int cancel) try {
  Session(cache, membership, std::move(workers), cancel).run();
} catch (const Cancelled&) {
  return;
} catch (const Disconnected&) {
  return;  // The attempt is ending.
} catch (const std::exception& error) {
  cache.say(log::Level::kWarning, fmt::format("no more state is kept in this attempt: {}", error.what()));
}

}  // namespace dtrain::state
