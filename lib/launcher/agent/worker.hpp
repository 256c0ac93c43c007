#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dtrain/launcher/os/keeper.hpp"
#include "dtrain/launcher/report/diagnosis/evidence.hpp"
#include "log_layout.hpp"
#include "worker_channel.hpp"
#include "worker_meter.hpp"

namespace dtrain::agent {

class Worker;
using Workers = std::vector<std::unique_ptr<Worker>>;

/// One process of the user's program, and what is seen of it. It may begin as a spare, and an engine worker
/// may serve several attempts. Destroying the last worker of a keeper kills all that they started.
class Worker {
 public:
  struct Order {
    int local_rank = 0;
    os::Environment environment;
    channel::Preload preload;  ///< For a Python spare.
    /// If set, this Python is started with the program as its arguments, and becomes the program at its
    /// Start.
    std::string waiter;
  };
  /// Starts the program once for each order, under one keeper. A failure shows in the workers' evidence.
  /// Throws Error only if the launcher itself is out of resources.
  static Workers spawn(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout,
                       std::vector<Order> orders);

  struct Handlers {
    std::function<void()> on_change;  ///< Must not destroy the worker.
    std::function<void(const channel::Up&, pid_t sender)> on_message;
  };
  /// Makes it a rank of the attempt that `layout` has begun. A spare or halted worker is sent `variables`.
  void assign(report::RankEvidence identity, LogLayout& layout, const os::Environment& variables);
  void watch(Handlers handlers) { handlers_ = std::move(handlers); }
  ~Worker();

  report::RankEvidence evidence(bool with_output);
  /// Takes in what it has told of its steps.
  report::RankTiming measure(const channel::Figures& figures);
  void send(const channel::Down& message) { channel_.send(message); }
  bool started() const { return seen_.pid != 0 || !running(); }
  bool running() const { return state_ < State::kReadingErrorFile; }
  bool failed() const { return seen_.failed(); }
  bool succeeded() const { return seen_.succeeded(); }
  bool has_raised() const { return seen_.exception.has_value(); }
  bool is_held_up() const { return seen_.exception && seen_.exception->held_up; }
  bool halted() const { return state_ == State::kHalted; }
  bool regroups() const { return running() && channel_.peer() != nullptr && channel_.peer()->hello.regroups; }
  /// It is at work, and a thread of it reads the channel.
  bool answers() const {
    return state_ == State::kWorking && channel_.peer() != nullptr && channel_.peer()->hello.answers;
  }
  bool is_ready_spare() const { return state_ == State::kSpare; }
  bool group_gone() const { return group_gone_; }
  /// Its error file is still being read.
  bool evidence_pending() const { return state_ == State::kReadingErrorFile; }
  bool is_engine() const { return program_.kind == options::Program::Kind::kEngine; }
  pid_t pid() const { return seen_.pid; }
  /// That of the program itself, which may run under a wrapper.
  pid_t program_pid() const { return channel_.peer() != nullptr ? channel_.peer()->pid : seen_.pid; }
  uint64_t output_bytes() const { return out_.bytes_read() + err_.bytes_read(); }
  int ending_signal() const { return seen_.exit ? seen_.exit->signal : 0; }
  int rank() const { return seen_.rank; }
  int local_rank() const { return seen_.local_rank; }
  /// Null if it was never started.
  os::Keeper* keeper() const;

  /// To its whole process group.
  void signal(int signal) const;
  /// To the rank's own process, and to neither a wrapper above it nor the data loaders below.
  void pass_signal(int signal);
  void stop(int signal);
  void halt();
  void abandon();
  void kill();

  /// Sampling. The thread in a worker answers; if it cannot run, a signal still gets the stack.
  void request_sample();
  bool awaits_sample() const { return sampling_ == Sampling::kAwaited && running(); }
  bool signal_for_stack();
  /// Unless `keep`, what was gathered is in the evidence only until drop_sample().
  void finish_sample(bool keep);
  void drop_sample();

  void match_window_size();
  /// Passes on the last of its output. Returns the streams that a descendant still has open.
  std::vector<UniqueFd> finish_output();

 private:
  enum class State {
    kLoadingSpare,
    kSpare,
    kLoadingRank,  ///< A spare that was assigned before it was ready, and has yet to be sent its Start.
    kWorking,
    kHalted,    ///< It has left one attempt, and waits for the next.
    kStopping,  ///< It has been signalled.
    kReadingErrorFile,
    kEnded,
  };
  enum class Sampling {
    kSettled,
    kAwaited,
    kPassing,  ///< The sample in the evidence is there only until drop_sample().
  };

  struct Siblings;
  Worker(boost::asio::io_context& io, const options::Program& program, UniqueFd out, UniqueFd err);

  void on_event(const os::ChildEvent& event);
  void on_exit(const os::ChildEvent& event);
  void on_attach();
  void on_message(channel::Up message, pid_t sender);
  void on_stack_line(std::string_view line);
  void admit_exception();
  void mark_stopped();
  std::vector<pid_t> rank_processes(int signal);
  std::optional<os::Usage> usage() const;
  void changed() const;
  double elapsed() const;

  const options::Program& program_;
  std::shared_ptr<Siblings> siblings_;
  size_t child_ = 0;
  WorkerChannel channel_;
  output::Stream out_;
  output::Stream err_;
  Handlers handlers_;
  LogLayout* layout_ = nullptr;
  std::filesystem::path error_file_;

  report::RankEvidence seen_;
  WorkerMeter meter_;
  double assigned_at_ = 0;
  /// From a program under a wrapper, which may yet go on. It counts once the worker or the job has failed.
  std::optional<channel::Exception> inner_exception_;
  double inner_exception_time_ = 0;
  std::string stack_text_;
  channel::Preload preload_;
  channel::Start start_;
  State state_ = State::kWorking;
  Sampling sampling_ = Sampling::kSettled;
  bool group_gone_ = false;  ///< What it started may outlive it, so this is no state of its own.
  os::Lifetime lifetime_;
};

}  // namespace dtrain::agent
