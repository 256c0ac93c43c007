#pragma once

#include <future>
#include <mutex>
#include <optional>

#include <boost/asio/io_context.hpp>

#include "commit_schedule.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/resources.hpp"
#include "folder.hpp"
#include "transfer.hpp"

namespace dtrain::state {

/// The commits that this node has, in memory and in the folder. It outlives attempts.
///
/// One thread at a time uses it, apart from find(). A buffer is given out again only once nothing refers to
/// it, so a commit stays whole for as long as it is held, written or sent.
class CommitCache {
 public:
  using RankRange = std::array<int, 2>;  ///< A node's first rank, and the number of ranks.

  explicit CommitCache(boost::asio::io_context& io) : io_(io) {}

  /// Throws Error. Only commits with a tag that starts with `launch` are ever written.
  void open(const std::string& folder, const std::string& launch);
  /// From the calls of open().
  double restarts_per_second() const;
  /// What a commit took. It outlives the attempt, for a node that has the same `rank_range` in the next.
  void note_timing(const RankRange& rank_range, const Timing& timing) { timed_ = {rank_range, timing}; }
  Timing timing(const RankRange& rank_range) const {
    return timed_.first == rank_range ? timed_.second : Timing();
  }
  std::vector<Holding> holdings() const;
  /// From memory, or else from the folder. Null if it is in neither.
  std::shared_ptr<Buffer> find(const Commit& commit, const Part& part) const;
  bool in_memory(const Commit& commit) const;
  /// Empty without a folder.
  std::string place_in_folder(const Commit& commit) const;
  /// It is started at the first call.
  const PartServer& server();

  /// A buffer to fill. Throws Error if there is no room for one.
  std::shared_ptr<Buffer> take(const Part& part, uint64_t size);
  /// Has a buffer ready for the next take() of each, if there is room. New memory is slow to get.
  void prepare(const Parts& parts);
  void hold(const Commit& commit, const Part& part, std::shared_ptr<Buffer> buffer);
  /// `commit` is whole in the job, or there is none. All others are let go.
  void keep_only(const std::optional<Commit>& commit);
  const std::optional<Commit>& kept() const { return kept_; }

  /// Writing goes on in the background.
  bool wants_write() const;
  bool writing();
  void write_kept();
  /// Waits for a write of any commit but the kept one, whose buffers are needed again.
  void finish_older_write();
  /// The last commit of which all that this node has is in the folder.
  const std::optional<Commit>& written() const { return written_; }
  /// Every node has written it.
  void settle(const Commit& commit);
  /// Writes all that is held, and returns when that is done.
  void write_all();

  /// From any thread. A warning is given once.
  void say(log::Level level, const std::string& text);

 private:
  struct Write {
    Commit commit;
    std::future<std::optional<double>> seconds;  ///< Nothing if it failed.
  };

  std::shared_ptr<Buffer> allocate(uint64_t capacity);
  std::optional<double> write(const Commit& commit, const Parts& parts, const std::set<Commit>& known);
  void finish_write();

  boost::asio::io_context& io_;
  os::Resources resources_;
  std::string launch_;
  int attempts_ = 0;
  double first_opened_ = 0;
  std::pair<RankRange, Timing> timed_;
  std::multimap<Part, std::shared_ptr<Buffer>> pool_;
  std::optional<Commit> kept_;
  std::set<Commit> known_;  ///< In the folder when it was opened, or put there by this launch.
  std::optional<Commit> written_;
  double next_write_ = 0;

  mutable std::mutex mutex_;  ///< For the next three.
  std::optional<Folder> folder_;
  std::map<Commit, Parts> held_;
  std::set<std::string> warnings_;

  std::optional<Write> write_;
  std::optional<PartServer> server_;
};

}  // namespace dtrain::state
