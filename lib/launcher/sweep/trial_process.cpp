#include "trial_process.hpp"

#include <fcntl.h>

#include <csignal>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/pipe.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "slots.hpp"

namespace dtrain::sweep {
namespace {

namespace attachment = options::attachment;

constexpr size_t kLongestReport = size_t{256} << 20;

void explain(const report::Report& report, TrialProcess::Ending& ending) {
  ending.cause = report.reason;
  for (const report::Attempt& attempt : report.attempts) {
    if (const auto& cause = attempt.diagnosis.root_cause) {
      ending.cause = report::headline(*cause, attempt.nodes);
      ending.slot_is_broken = cause->kind == report::Kind::kHardware;
    }
  }
}

}  // namespace

TrialProcess::TrialProcess(boost::asio::io_context& io, const std::string& node,
                           const attachment::LaunchRequest& launch_request,
                           const os::Environment& environment, Handlers handlers)
    : handlers_(std::move(handlers)),
      started_(monotonic_seconds()),
      is_remote_(!node.empty()),
      beat_timer_(io) {
  os::Pipe input = os::open_socket_pair();
  os::Pipe errors = os::open_pipe();
  orders_ = std::make_shared<os::LineSocket>(io, std::move(input.writer), 0);
  orders_->send(encode(launch_request));
  errors_ = std::make_shared<os::LineSocket>(io, std::move(errors.reader), kLongestReport);
  errors_->start({[this](std::string_view line) { read(line); }, [](int) {}});

  std::vector<std::string> command = dtrain_on(node);
  command.insert(command.end(), {"launch", "--attached"});
  std::vector<os::Launch> launches;
  launches.push_back({os::find_program(command.front(), environment).value_or(command.front()), command,
                      environment, std::move(input.reader),
                      UniqueFd(::open("/dev/null", O_WRONLY | O_CLOEXEC)), std::move(errors.writer)});
  keeper_.emplace(io, std::move(launches), [this](const os::ChildEvent& event) {
    using Type = os::ChildEvent::Type;
    if (event.type == Type::kStartFailed) last_words_ = error_text(event.error);
    if (event.type == Type::kExited || event.type == Type::kStartFailed) {
      beat_timer_.set(0, [this] { end(); });
    }
  });
  beat();
}

void TrialProcess::beat() {
  orders_->send("\n");
  beat_timer_.set(attachment::kBeatSeconds, [this] { beat(); });
}

void TrialProcess::stop_early() {
  if (!std::exchange(told_to_stop_, true)) send({attachment::Order::Action::kStop, SIGTERM});
}

void TrialProcess::read(std::string_view line) try {
  if (skip(line, attachment::kReportMark)) {
    report_ = report::read_report(line);
  } else if (const auto news =
                 skip(line, attachment::kScoresMark) ? attachment::decode_scores(line) : std::nullopt) {
    if (std::exchange(attempt_, news->attempt) != news->attempt) repeats_until_ = last_step_;
    if (news->scores.step <= repeats_until_) return;
    last_step_ = news->scores.step;
    handlers_.on_scores(news->scores);
  } else if (!line.starts_with('\036') && !trim(line).empty()) {
    skip(line, "dtrain: ");
    last_words_ = line;
  }
} catch (const Error& error) {
  last_words_ = error.what();
}

void TrialProcess::end() {
  errors_->drain();
  Ending ending{.seconds = monotonic_seconds() - started_};
  if (!report_) {
    ending.cause = "its launcher ended early" + (last_words_.empty() ? "" : ": " + last_words_);
    ending.slot_is_broken = is_remote_;
  } else if (report_->outcome == report::Outcome::kSucceeded) {
    ending.state = Trial::State::kFinished;
  } else if (report_->outcome != report::Outcome::kStopped) {
    explain(*report_, ending);
  } else if (told_to_stop_) {
    ending.state = Trial::State::kStopped;
  } else {
    ending.cause = "it was stopped from outside the sweep";
  }
  std::exchange(handlers_.on_end, {})(ending);
}

}  // namespace dtrain::sweep
