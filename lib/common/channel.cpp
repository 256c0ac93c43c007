#include "dtrain/common/channel.hpp"

#include "dtrain/common/json.hpp"

namespace dtrain::channel {

NLOHMANN_JSON_SERIALIZE_ENUM(Failure, {{Failure::kUntold, nullptr},
                                       {Failure::kOwn, "own"},
                                       {Failure::kMismatch, "mismatch"},
                                       {Failure::kNoStore, "no-store"},
                                       {Failure::kTimedOut, "timed-out"},
                                       {Failure::kLostPeer, "lost-peer"}})
DTRAIN_JSON(Hello, answers, stack_signal, stack_thread, regroups)
DTRAIN_JSON(SampledStep, seconds, weight, in_flight)
DTRAIN_JSON(Figures, steps, seconds_since_step, sampled_steps, on_gpu, spins)
DTRAIN_JSON(Measure, interval_seconds)
DTRAIN_JSON(Frame, file, line, function)
DTRAIN_JSON(Profile::Stack, frames, waiting, samples)
DTRAIN_JSON_DECLARED(Profile, id, samples, frames, stacks)
DTRAIN_JSON_DECLARED(ProfileRequest, id, seconds, most_stacks)
DTRAIN_JSON(Waiting, seconds)
DTRAIN_JSON(Collective, group, name, sequence, inputs, pending, members, seconds, label)
DTRAIN_JSON(Imported, step, seconds)
DTRAIN_JSON(SpareLimit, steps, seconds, obstacle)
DTRAIN_JSON(ColdStart, reason)
DTRAIN_JSON(Interpreter, path, description)
DTRAIN_JSON(Preload, steps, program)
DTRAIN_JSON(Start, environment)
DTRAIN_JSON_DECLARED(Exception, message, traceback, permanent, failure, peer, held_up)
DTRAIN_JSON_DECLARED(Scores, step, total_steps, values, notes)
DTRAIN_JSON_DECLARED(Progress, step, total_steps, loss, values)
DTRAIN_JSON_DECLARED(WorkerSample, stack, waiting, collectives, store_port, handled, handling, peer,
                     thread_error, loader_stack)

std::map<std::string, std::optional<double>> Progress::numbers() const {
  auto all = values;
  if (loss) all["loss"] = loss;
  return all;
}

std::string encode(const Up& message) { return to_json_line(message); }
std::string encode(const Down& message) { return to_json_line(message); }

std::optional<Up> decode_up(std::string_view line) { return from_json_line<Up>(line); }
std::optional<Down> decode_down(std::string_view line) { return from_json_line<Down>(line); }

}  // namespace dtrain::channel
