#pragma once

#include "dtrain/launcher/options/attachment.hpp"
#include "dtrain/launcher/os/keeper.hpp"
#include "dtrain/launcher/os/line_socket.hpp"
#include "dtrain/launcher/os/timer.hpp"
#include "dtrain/launcher/report/diagnosis/report.hpp"
#include "scheduler.hpp"

namespace dtrain::sweep {

/// One trial's launcher, here or through srun. It ends with this object, or with this process.
class TrialProcess {
 public:
  struct Ending {
    Trial::State state = Trial::State::kFailed;
    double seconds = 0;
    std::string cause;            ///< Of a failure.
    bool slot_is_broken = false;  ///< Its GPU or its node failed, and not its program.
  };
  struct Handlers {
    /// What a restart repeats comes only once.
    std::function<void(const channel::Scores&)> on_scores;
    /// It may destroy this object.
    std::function<void(const Ending&)> on_end;
  };

  TrialProcess(boost::asio::io_context& io, const std::string& node,
               const options::attachment::LaunchRequest& launch_request, const os::Environment& environment,
               Handlers handlers);

  /// As `dtrain stop` would. Only a trial that was told so ends as stopped.
  void stop_early();
  void send(const options::attachment::Order& order) { orders_->send(encode(order)); }

 private:
  void beat();
  void read(std::string_view line);
  void end();

  Handlers handlers_;
  double started_;
  bool is_remote_;
  std::shared_ptr<os::LineSocket> orders_;
  std::shared_ptr<os::LineSocket> errors_;
  os::Timer beat_timer_;
  std::optional<os::Keeper> keeper_;

  bool told_to_stop_ = false;
  int attempt_ = 0;
  int64_t last_step_ = -1;
  int64_t repeats_until_ = -1;
  std::string last_words_;
  std::optional<report::Report> report_;
};

}  // namespace dtrain::sweep
