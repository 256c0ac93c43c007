// The sweep's event loop: it keeps the slots busy, and does what the scheduler says.

#include <csignal>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/job_signals.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/terminal.hpp"
#include "dtrain/launcher/output/console.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "dtrain/launcher/sweep/sweep.hpp"
#include "record.hpp"
#include "trial_process.hpp"
#include "views.hpp"

namespace dtrain::sweep {
namespace {

using Action = options::attachment::Order::Action;

constexpr double kRedrawSeconds = 0.25;
constexpr size_t kMostNotes = 10;

class Driver {
 public:
  Driver(const Plan& plan, const os::Environment& environment)
      : plan_(plan),
        environment_(environment),
        record_(plan),
        scheduler_(plan.goal(), record_.load()),
        slots_(divide(find_nodes(environment), plan.workers(), plan.slots(),
                      static_cast<int>(plan.points().size()))),
        running_(slots_.size()),
        signals_(io_, {SIGTERM, SIGINT, SIGHUP, SIGQUIT},
                 {.on_stop = [this](int signal) { stop(signal); },
                  .on_pass = [this](int signal) { order_all({Action::kPassSignal, signal}); },
                  .on_resize = [] {}}),
        console_(io_),
        redraw_timer_(io_),
        is_live_(console_.err().is_terminal() && os::lookup(environment, "TERM") != "dumb") {}

  int run() {
    const Goal& goal = plan_.goal();
    log::info("looking for the {} {}, {} at a time in {}: {}", goal.maximise ? "highest" : "lowest",
              goal.metrics.size() == 1 ? goal.metrics.front() : "loss", counted(slots_.size(), "trial"),
              plan_.folder().native(), tally(scheduler_));
    if (is_live_) draw();
    fill_slots();
    io_.run();
    if (stop_signal_ != 0) return 128 + stop_signal_;
    return scheduler_.best() ? 0 : 1;
  }

 private:
  void fill_slots() {
    for (size_t slot = 0; slot < slots_.size() && stop_signal_ == 0; ++slot) {
      if (running_[slot] || broken_.contains(slot)) continue;
      if (const auto index = scheduler_.start_next()) start(*index, slot);
    }
    if (std::ranges::none_of(running_, [](const auto& each) { return each != nullptr; })) finish();
  }

  void start(size_t index, size_t slot) {
    record_.prepare(index);
    const TrialProcess::Handlers handlers{
        .on_scores = [=, this](const channel::Scores& scores) { add(index, slot, scores); },
        .on_end = [=, this](const TrialProcess::Ending& ending) { end(index, slot, ending); }};
    running_[slot] = std::make_unique<TrialProcess>(
        io_, slots_[slot].node, plan_.launch_request(index, slots_[slot]), environment_, handlers);
  }

  void add(size_t index, size_t slot, const channel::Scores& scores) {
    for (const std::string& note : scores.notes) {
      if (notes_.size() < kMostNotes && notes_.insert(note).second) say("note: " + note);
    }
    if (scheduler_.add(index, scores)) running_[slot]->stop_early();
  }

  void end(size_t index, size_t slot, const TrialProcess::Ending& ending) {
    running_[slot].reset();
    if (stop_signal_ != 0 && ending.state == Trial::State::kFailed) {
      scheduler_.requeue(index);
    } else if (ending.slot_is_broken && broken_.size() + 1 < slots_.size()) {
      say(fmt::format("trial {} moves to another slot, and its own is set aside: {}", index + 1,
                      ending.cause));
      broken_.insert(slot);
      scheduler_.requeue(index);
    } else {
      scheduler_.end(index, ending.state, ending.seconds, ending.cause);
      const Trial& trial = scheduler_.trials()[index];
      record_.save(index, trial);
      if (!is_live_ || trial.state == Trial::State::kFailed) say(news_of(plan_, scheduler_, index));
    }
    fill_slots();
  }

  void stop(int signal) {
    if (has_finished_) return io_.stop();
    say(stop_signal_ != 0 ? "killing the trials"
                          : "stopping the trials; the same command goes on with the sweep");
    if (stop_signal_ == 0) stop_signal_ = signal;
    order_all({Action::kStop, signal});
  }

  void order_all(const options::attachment::Order& order) {
    for (const auto& process : running_) {
      if (process) process->send(order);
    }
  }

  void finish() {
    has_finished_ = true;
    redraw_timer_.cancel();
    erase_table();
    write_file_atomically(page_file(plan_), result_page(plan_, scheduler_));
    console_.out().write(
        this, plan_.prints_json() ? result_json(plan_, scheduler_) : result_text(plan_, scheduler_));
    console_.when_flushed([this] { io_.stop(); });
  }

  void say(const std::string& text) {
    erase_table();
    log::info("{}", report::printable_line(text));
  }

  /// The table stands below all else, and is drawn over in place.
  void draw() {
    const auto [rows, columns] = os::window_size(console_.err().fd());
    const std::vector<std::string> lines = live_table(plan_, scheduler_, rows, columns);
    if (lines != drawn_) {
      console_.err().write(this, fmt::format("{}{}\n", eraser(), fmt::join(lines, "\n")));
      drawn_ = lines;
    }
    redraw_timer_.set(kRedrawSeconds, [this] { draw(); });
  }

  std::string eraser() const { return drawn_.empty() ? "" : fmt::format("\r\x1b[{}A\x1b[J", drawn_.size()); }

  void erase_table() {
    // It goes up a line more and ends that, since the console would end a line that is left open.
    if (!drawn_.empty()) console_.err().write(this, eraser() + "\x1b[A\n");
    drawn_.clear();
  }

  boost::asio::io_context io_{1};
  const Plan& plan_;
  const os::Environment& environment_;
  TrialRecord record_;
  TrialScheduler scheduler_;
  std::vector<TrialSlot> slots_;
  std::vector<std::unique_ptr<TrialProcess>> running_;  ///< For each slot.
  std::set<size_t> broken_;
  std::set<std::string> notes_;
  os::JobSignals signals_;
  output::Console console_;
  os::Timer redraw_timer_;
  bool is_live_;
  std::vector<std::string> drawn_;
  int stop_signal_ = 0;
  bool has_finished_ = false;
};

}  // namespace

int run(const options::CommandLine& line, const os::Environment& environment) {
  os::raise_descriptor_limit();
  const Plan plan(line, environment);
  return Driver(plan, environment).run();
}

}  // namespace dtrain::sweep
