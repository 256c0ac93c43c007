#include "worker.hpp"

#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <set>

#include <fmt/format.h>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/overloaded.hpp"
#include "dtrain/launcher/options/substitute.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "error_file.hpp"

namespace dtrain::agent {
namespace {

using Event = os::ChildEvent::Type;

constexpr size_t kStackBytes = 64 << 10;

std::string explain_start_failure(const std::string& program, int error) {
  std::string remedy = "Check the path.";
  if (error == ENOENT && ::access(program.c_str(), F_OK) == 0) {
    return fmt::format(
        "cannot run {}: the interpreter that its first line names does not exist. Correct that line, "
        "and check that it does not end in CRLF.",
        program);
  }
  if (error == EACCES) remedy = "Make it executable with chmod +x.";
  if (error == ENOEXEC) {
    remedy = "A script needs a first line such as #!/bin/sh; a Python script needs no --no-python.";
  }
  if (error == EAGAIN || error == ENOMEM) remedy = "Check ulimit -u and free memory.";
  if (error == E2BIG) remedy = "Shorten the arguments or the environment.";
  return fmt::format("cannot run {}: {}. {}", program, error_text(error), remedy);
}

}  // namespace

/// The workers that one keeper started, by its numbering. Those that were destroyed are null.
struct Worker::Siblings {
  std::vector<Worker*> workers;
  std::optional<os::Keeper> keeper;

  void deliver(const os::ChildEvent& event) {
    for (size_t child = 0; child < workers.size(); ++child) {
      const bool concerned = event.type == Event::kAllGone || event.child == child;
      if (concerned && workers[child] != nullptr) workers[child]->on_event(event);
    }
  }
};

Workers Worker::spawn(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout,
                      std::vector<Order> orders) {
  const options::Program& program = settings.program;
  const std::string& obstacle = program.obstacle;
  const auto siblings = std::make_shared<Siblings>();
  Workers workers;
  std::vector<os::Launch> launches;
  for (Order& order : orders) {
    os::Pipe out = layout.open_stream(order.local_rank, options::kStdout);
    os::Pipe err = layout.open_stream(order.local_rank, options::kStderr);
    Worker& worker =
        *workers.emplace_back(new Worker(io, program, std::move(out.reader), std::move(err.reader)));
    worker.seen_.start_error = obstacle;
    worker.group_gone_ = !obstacle.empty();
    if (order.environment.contains(channel::kSpareVariable)) worker.state_ = State::kLoadingSpare;
    if (!obstacle.empty()) worker.state_ = State::kEnded;
    worker.preload_ = std::move(order.preload);
    worker.siblings_ = siblings;
    worker.child_ = launches.size();
    siblings->workers.push_back(&worker);

    order.environment[channel::kAddressVariable] = worker.channel_.address();
    std::vector<std::string> arguments = program.arguments;
    for (std::string& argument : std::span(arguments).subspan(1)) {
      argument = options::substitute(argument, {{"local_rank", std::to_string(order.local_rank)}});
    }
    if (!order.waiter.empty()) {
      arguments.insert(arguments.begin(), {order.waiter, "-c", "", program.executable});
    }
    launches.push_back({.program = order.waiter.empty() ? program.executable : order.waiter,
                        .arguments = std::move(arguments),
                        .environment = std::move(order.environment),
                        .output = std::move(out.writer),
                        .errors = std::move(err.writer),
                        .cpus = settings.slots[order.local_rank].cpus});
  }
  if (obstacle.empty() && !launches.empty()) {
    siblings->keeper.emplace(io, std::move(launches),
                             [self = siblings.get()](const auto& event) { self->deliver(event); });
  }
  return workers;
}

Worker::Worker(boost::asio::io_context& io, const options::Program& program, UniqueFd out, UniqueFd err)
    : program_(program),
      channel_(io, {.on_attach = [this] { on_attach(); },
                    .on_message = [this](channel::Up message,
                                         pid_t sender) { on_message(std::move(message), sender); },
                    .on_stack_line = [this](std::string_view line) { on_stack_line(line); }}),
      out_(io, std::move(out)),
      err_(io, std::move(err)) {}

Worker::~Worker() { siblings_->workers[child_] = nullptr; }

void Worker::assign(report::RankEvidence identity, LogLayout& layout, const os::Environment& variables) {
  identity.pid = seen_.pid;
  identity.start_error = seen_.start_error;
  seen_ = std::move(identity);
  assigned_at_ = monotonic_seconds();
  meter_ = WorkerMeter(assigned_at_, usage().value_or(os::Usage{}));
  layout_ = &layout;
  error_file_ = variables.at("TORCHELASTIC_ERROR_FILE");
  out_.set_destinations(layout.route(seen_.local_rank, options::kStdout));
  err_.set_destinations(layout.route(seen_.local_rank, options::kStderr));
  if (state_ != State::kLoadingSpare && state_ != State::kSpare && state_ != State::kHalted) return;

  seen_.warm = true;
  if (state_ != State::kHalted && seen_.pid != 0) os::set_expendable(seen_.pid, false);
  start_ = {};
  for (const auto& [name, value] : variables) start_.environment.push_back(fmt::format("{}={}", name, value));
  state_ = state_ == State::kLoadingSpare ? State::kLoadingRank : State::kWorking;
  if (state_ == State::kWorking) channel_.send(start_);
}

report::RankEvidence Worker::evidence(bool with_output) {
  report::RankEvidence evidence = seen_;
  evidence.figures =
      meter_.figures(usage(), seen_.exit ? assigned_at_ + seen_.exit->time : monotonic_seconds());
  if (with_output) evidence.stderr_tail = err_.tail();
  return evidence;
}

report::RankTiming Worker::measure(const channel::Figures& figures) {
  report::RankTiming timing = meter_.add(figures, usage().value_or(os::Usage{}), monotonic_seconds());
  timing.rank = seen_.rank;
  return timing;
}

std::optional<os::Usage> Worker::usage() const {
  return running() && program_pid() != 0 ? os::usage_of(program_pid()) : std::nullopt;
}

os::Keeper* Worker::keeper() const { return siblings_->keeper ? &*siblings_->keeper : nullptr; }

void Worker::signal(int signal) const {
  if (!group_gone_) keeper()->signal(child_, signal);
}

void Worker::pass_signal(int signal) {
  if (!running()) return;
  seen_.passed_signal = signal;
  for (const pid_t process : rank_processes(signal)) keeper()->signal_process(process, signal);
}

/// The topmost processes that handle the signal, from the program that speaks on the channel or else from the
/// worker. That leaves out a wrapper that would die of it, and forks that inherited the handler.
std::vector<pid_t> Worker::rank_processes(int signal) {
  channel_.drain();
  const WorkerChannel::Peer* peer = channel_.peer();
  const std::optional<os::Process> own = os::find_process(peer != nullptr ? peer->pid : seen_.pid);
  if (!own) return seen_.pid != 0 ? std::vector{seen_.pid} : std::vector<pid_t>();
  if (own->catches(signal)) return {own->pid};
  std::vector<pid_t> handlers;
  std::set<pid_t> covered;
  for (const os::Process& process : os::descendants(own->pid)) {
    if (!covered.contains(process.parent) && !process.catches(signal)) continue;
    if (!covered.contains(process.parent)) handlers.push_back(process.pid);
    covered.insert(process.pid);
  }
  return handlers.empty() ? std::vector{own->pid} : handlers;
}

void Worker::mark_stopped() {
  channel_.drain();  // What it said before now is its own doing.
  admit_exception();
  if (running() && !seen_.stop_time) seen_.stop_time = elapsed();
}

void Worker::stop(int stop_signal) {
  mark_stopped();
  if (running()) state_ = State::kStopping;
  signal(stop_signal);
  signal(SIGCONT);
}

void Worker::halt() {
  mark_stopped();
  channel_.send(channel::Halt{});
}

void Worker::abandon() { channel_.send(channel::Abandon{}); }

void Worker::kill() {
  mark_stopped();
  if (running()) state_ = State::kStopping;
  seen_.killed = seen_.killed || running();
  signal(SIGKILL);
}

void Worker::request_sample() {
  if (!running() || seen_.stop_time) return;
  channel_.drain();
  const WorkerChannel::Peer* peer = channel_.peer();
  seen_.process_state =
      os::find_process(peer != nullptr ? peer->pid : seen_.pid).value_or(os::Process{}).state;
  stack_text_.clear();
  if (peer == nullptr || seen_.process_state == 'T' || seen_.exception) return;
  sampling_ = Sampling::kAwaited;
  if (peer->hello.answers) {
    channel_.send(channel::SampleRequest{});
  } else {
    signal_for_stack();
  }
}

bool Worker::signal_for_stack() {
  const WorkerChannel::Peer* peer = channel_.peer();
  if (!awaits_sample() || peer == nullptr || peer->hello.stack_signal == 0) return false;
  if (!stack_text_.empty()) return true;
  // Aimed at the probe's own thread, it interrupts none of the script's system calls.
  return ::syscall(SYS_tgkill, peer->pid, peer->hello.stack_thread, peer->hello.stack_signal) == 0 ||
         ::kill(peer->pid, peer->hello.stack_signal) == 0;
}

void Worker::finish_sample(bool keep) {
  channel_.drain();
  // An exception comes with its own sample, which says more.
  if (awaits_sample() && !stack_text_.empty() && !seen_.exception) {
    seen_.sample = {.stack = std::exchange(stack_text_, {})};
    sampling_ = Sampling::kPassing;
  }
  if (keep || sampling_ == Sampling::kAwaited) sampling_ = Sampling::kSettled;
  if (!keep) return;
  admit_exception();
  err_.drain();
}

void Worker::drop_sample() {
  if (std::exchange(sampling_, Sampling::kSettled) == Sampling::kPassing) seen_.sample.reset();
  seen_.process_state = 0;
}

void Worker::match_window_size() {
  out_.match_window_size();
  err_.match_window_size();
  signal(SIGWINCH);
}

std::vector<UniqueFd> Worker::finish_output() {
  std::vector<UniqueFd> open;
  for (output::Stream* stream : {&out_, &err_}) {
    if (UniqueFd source = stream->finish()) open.push_back(std::move(source));
  }
  return open;
}

void Worker::on_event(const os::ChildEvent& event) {
  switch (event.type) {
    case Event::kStarted:
      seen_.pid = event.pid;
      if (state_ <= State::kSpare) os::set_expendable(seen_.pid, true);
      break;
    case Event::kStartFailed:
      seen_.start_error = explain_start_failure(program_.executable, event.error);
      state_ = State::kEnded;
      break;
    case Event::kExited:
      on_exit(event);
      break;
    case Event::kGroupGone:
    case Event::kAllGone:
      group_gone_ = true;
      break;
  }
  changed();
}

void Worker::on_exit(const os::ChildEvent& event) {
  channel_.drain();
  seen_.exit = {.code = WIFEXITED(event.status) ? WEXITSTATUS(event.status) : 0,
                .signal = WIFSIGNALED(event.status) ? WTERMSIG(event.status) : 0,
                .time = elapsed(),
                .peak_memory_bytes = event.peak_memory_bytes};
  state_ = State::kEnded;
  if (layout_ == nullptr) return;
  out_.drain();
  err_.drain();
  // An exception that it printed before it exited with 0 may be what the other ranks died of.
  if (seen_.succeeded() && report::printed_exception(err_.tail())) seen_.stderr_tail = err_.tail();
  if (seen_.exit->code == 0) return;
  admit_exception();
  if (error_file_.empty()) return;
  if (seen_.exception) {
    if (program_.kind != options::Program::Kind::kRunPath) return;
    layout_->disk().run(
        [file = error_file_, exception = *seen_.exception] { write_error_file(file, exception); });
    return;
  }
  state_ = State::kReadingErrorFile;
  layout_->disk().ask([file = error_file_] { return read_error_file(file); },
                      lifetime_.guard([this](std::optional<channel::Exception> recorded) {
                        seen_.exception = std::move(recorded);
                        seen_.exception_time = seen_.exit->time;
                        state_ = State::kEnded;
                        changed();
                      }));
}

/// Under a wrapper, what an earlier program said is not about this one.
void Worker::on_attach() {
  const bool loading = state_ == State::kLoadingSpare || state_ == State::kLoadingRank;
  if (loading && !is_engine()) channel_.send(preload_);
  inner_exception_.reset();
  seen_.crash_stack.clear();
  seen_.sample.reset();
}

void Worker::on_message(channel::Up message, pid_t sender) {
  std::visit(Overloaded{
                 [&](channel::Exception& exception) {
                   inner_exception_ = std::move(exception);
                   inner_exception_time_ = elapsed();
                   // Its start may not have been reported yet. Only the keeper's own child is the worker.
                   const auto process = sender == seen_.pid ? std::nullopt : os::find_process(sender);
                   if (sender == seen_.pid || (process && process->parent == keeper()->pid()) || regroups()) {
                     admit_exception();
                   }
                   changed();
                 },
                 [&](channel::WorkerSample& sample) {
                   if (seen_.stop_time) return;
                   seen_.sample = std::move(sample);
                   sampling_ = sampling_ == Sampling::kAwaited ? Sampling::kPassing : Sampling::kSettled;
                 },
                 [&](channel::Progress& progress) { seen_.progress = progress; },
                 [&](channel::SpareLimit& limit) {
                   preload_.steps.resize(std::min(preload_.steps.size(), limit.steps));
                 },
                 [&](channel::ColdStart&) { seen_.warm = false; },
                 [&](channel::SpareReady&) {
                   if (state_ == State::kLoadingSpare) state_ = State::kSpare;
                   if (state_ != State::kLoadingRank) return;
                   state_ = State::kWorking;
                   channel_.send(start_);
                 },
                 [&](channel::Halted&) {
                   if (state_ == State::kWorking) state_ = State::kHalted;
                   changed();
                 },
                 [](auto&) {},
             },
             message);
  if (handlers_.on_message) handlers_.on_message(message, sender);
}

void Worker::on_stack_line(std::string_view line) {
  if (line.starts_with("Fatal ")) {
    seen_.crash_stack.clear();
    seen_.crash_time = elapsed();
  }
  std::string& text =
      line.starts_with("Fatal ") || !seen_.crash_stack.empty() ? seen_.crash_stack : stack_text_;
  if (text.size() < kStackBytes && !(text.empty() && line.empty())) text.append(line) += '\n';
}

void Worker::admit_exception() {
  if (!inner_exception_ || seen_.exception) return inner_exception_.reset();
  seen_.exception = std::exchange(inner_exception_, std::nullopt);
  seen_.exception_time = inner_exception_time_;
  if (sampling_ == Sampling::kPassing) sampling_ = Sampling::kSettled;
}

void Worker::changed() const {
  if (handlers_.on_change) handlers_.on_change();
}

double Worker::elapsed() const { return monotonic_seconds() - assigned_at_; }

}  // namespace dtrain::agent
