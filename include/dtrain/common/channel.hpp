#pragma once

// The worker channel: JSON lines, both ways, between a worker and its launcher. The engine speaks it
// directly and Python workers through the probe.
//
// A line going up that does not start with `{` is stack text, so that a signal handler can write it.
// Text that opens with "Fatal " is the stack of a crash; any other answers Hello::stack_signal.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace dtrain::channel {

/// Names the abstract Unix stream socket to connect to, without its leading NUL.
inline constexpr const char* kAddressVariable = "DTRAIN_CHANNEL";
/// Seconds between a worker's checks of whether it is stuck waiting for other ranks.
inline constexpr const char* kCheckIntervalVariable = "DTRAIN_CHECK_INTERVAL";
/// Set to 1 for a worker that should load what it can, send SpareReady and wait for Start.
inline constexpr const char* kSpareVariable = "DTRAIN_SPARE";
/// Set to 1 when the job can restart or resize, so that spares and outliving an attempt are of use.
inline constexpr const char* kRegroupVariable = "DTRAIN_REGROUP";
/// For programs other than Python: the run's folder on this node, which outlives attempts. Unset without one.
inline constexpr const char* kRunFolderVariable = "DTRAIN_RUN_FOLDER";

/// For the engine: the interpreter that runs a job's Python components.
inline constexpr const char* kPythonVariable = "DTRAIN_PYTHON";
/// For scripts: the folder that has the engine, if there is one.
inline constexpr const char* kEngineVariable = "DTRAIN_ENGINE";

/// In a sweep's trial: the folder that is its own.
inline constexpr const char* kTrialVariable = "DTRAIN_TRIAL";

/// How to get a sample from this worker. Sent first, and again when it changes.
struct Hello {
  static constexpr auto kType = "hello";
  bool answers = false;   ///< A thread is reading the channel.
  int stack_signal = 0;   ///< Makes the worker write its stacks even if that thread is stuck; 0 if none does.
  int stack_thread = 0;   ///< The thread to send that signal to; 0 for the process.
  bool regroups = false;  ///< It can outlive an attempt: it obeys Halt, and then Start.
};

/// What kind of failure an Exception is, by the worker's own account.
enum class Failure {
  kUntold,    ///< The message may hold a library's words, by which the launcher judges.
  kOwn,       ///< The worker's own, whatever the message seems to say.
  kMismatch,  ///< It was in another collective than its peer.
  kNoStore,
  kTimedOut,
  kLostPeer,
};

/// An error that is about to end the worker.
struct Exception {
  static constexpr auto kType = "exception";
  std::string message;     ///< With its type where it has one: "ValueError: corrupt shard 17".
  std::string traceback;   ///< As the language prints it.
  bool permanent = false;  ///< No restart can mend it, as with a bad job file.
  Failure failure = Failure::kUntold;
  std::optional<int> peer;  ///< The rank that it lost or waited for, if it knows.
  bool held_up = false;     ///< A thread that does not end keeps the worker from exiting.
};

/// Sent for the first step of each attempt, and then at most a few times a second.
struct Progress {
  static constexpr auto kType = "progress";
  int64_t step = 0;
  int64_t total_steps = 0;  ///< 0 if it is not known.
  std::optional<double> loss;
  std::map<std::string, std::optional<double>> values;  ///< A script's other numbers; nothing if not finite.

  /// Those and the loss.
  std::map<std::string, std::optional<double>> numbers() const;
};

/// For a sweep, which must miss none: each call of dtrain.log, and each row of the engine's log.
struct Scores {
  static constexpr auto kType = "scores";
  int64_t step = 0;
  int64_t total_steps = 0;                              ///< 0 if it is not known.
  std::map<std::string, std::optional<double>> values;  ///< Nothing if not finite.
  std::vector<std::string> notes;  ///< On the job, as that it is not on the GPU. With an attempt's first row.
};

struct SampledStep {
  double seconds = 0;
  double weight = 0;  ///< Of the next figure, against other steps'.
  /// The share of the step in which the rank had a collective unfinished, whether or not a thread waited for
  /// it. On a GPU it may be over 1, since the host can be whole steps ahead.
  double in_flight = 0;
};

/// Sent after the attempt's first step, and then once in each Measure::interval_seconds that had a step.
struct Figures {
  static constexpr auto kType = "figures";
  int64_t steps = 0;  ///< In this attempt.
  double seconds_since_step = 0;
  std::vector<SampledStep> sampled_steps;  ///< Some of those since the last message.
  bool on_gpu = false;                     ///< Its collectives run there.
  bool spins = false;                      ///< Its main thread may use the CPU while it waits.
};

struct Frame {
  std::string file;  ///< Empty for a phase of the engine's step.
  int line = 0;
  std::string function;
};

/// Where the main thread has been. It answers ProfileRequest.
struct Profile {
  static constexpr auto kType = "profile";
  struct Stack {
    std::vector<size_t> frames;  ///< Places in Profile::frames, the outermost first.
    bool waiting = false;        ///< For other ranks.
    int64_t samples = 0;
  };
  int id = 0;
  int64_t samples = 0;  ///< With those of the rarest stacks, which may be left out.
  std::vector<Frame> frames;
  std::vector<Stack> stacks;
};

/// Sent at each check while the worker has been in one wait for other ranks since the check before.
struct Waiting {
  static constexpr auto kType = "waiting";
  double seconds = 0;
};

/// Sent at each check if the worker has stepped, communicated or begun a pass of its model since the one
/// before, once it is past its start.
struct Active {
  static constexpr auto kType = "active";
};

/// A rank's oldest unfinished collective in one process group, or else its latest.
struct Collective {
  std::string group;         ///< The same on every member; "0" is the default group.
  std::string name;          ///< Such as "all_reduce".
  int64_t sequence = 0;      ///< Counts the group's collectives from 1.
  std::string inputs;        ///< Types and shapes, such as "Float[4, 8]".
  bool pending = false;      ///< Also if it has just failed.
  std::vector<int> members;  ///< Global ranks; empty when the group is the whole job.
  double seconds = 0;        ///< Since the rank entered it; 0 if unknown.
  std::string label;         ///< The group's name in a device mesh, or its description. May be empty.
};

/// Where the worker is. Answers SampleRequest, and is also sent just before an Exception or an exit.
struct WorkerSample {
  static constexpr auto kType = "sample";
  std::string stack;     ///< The main thread's, in the form of Exception::traceback. May be empty.
  bool waiting = false;  ///< It is blocked on other ranks: in a collective, a receive or the group's start.
  std::vector<Collective> collectives;
  int store_port = 0;   ///< The port that it is dialling, if it waits to connect to the store.
  std::string handled;  ///< The traceback of the exception that it was handling when it chose to exit.
  /// The exception whose `except` or `finally` block it is in, or was in when that block raised another.
  std::optional<Exception> handling;
  std::optional<int> peer;                ///< Of the send or receive that it waits in.
  std::optional<Exception> thread_error;  ///< The last that ended another of its threads.
  std::string loader_stack;               ///< Of the DataLoader process whose batch it waits for.
};

/// A Python worker has started, and will tell of its imports. A wrapper may start several in turn.
struct Interpreter {
  static constexpr auto kType = "interpreter";
  std::string path;
  std::string description;  ///< How it was started. Only the probe reads it.
};

/// A Python worker has begun an import, which Imported will end.
struct Importing {
  static constexpr auto kType = "importing";
};

/// A Python worker has imported an installed module, other than by the loading of another.
struct Imported {
  static constexpr auto kType = "imported";
  std::string step;    ///< What a spare needs to repeat that. Only the probe reads it.
  double seconds = 0;  ///< That it took; 0 for the standard library.
};

/// The worker has taken the attempt's first optimizer step.
struct Stepped {
  static constexpr auto kType = "stepped";
};

/// A spare can take only the first steps of its Preload. If it has begun another, it starts over.
struct SpareLimit {
  static constexpr auto kType = "spare-limit";
  size_t steps = 0;
  double seconds = 0;    ///< That the rest took in the cold start.
  std::string obstacle;  ///< With the user's file and line, and the remedy.
};

/// A spare has found at its Start that what it loaded no longer holds, and starts over as a plain worker.
struct ColdStart {
  static constexpr auto kType = "cold-start";
  std::string reason;
};

/// A spare has loaded all that it was asked to, and waits for Start.
struct SpareReady {
  static constexpr auto kType = "spare-ready";
};

/// Answers Halt: the worker has dropped its process group and its store client, and waits for Start.
struct Halted {
  static constexpr auto kType = "halted";
};

/// Ends the attempt for a worker that regroups, in place of SIGTERM.
struct Halt {
  static constexpr auto kType = "halt";
};

/// Comes with the signal to stop when a rank has failed. NCCL would wait for it, so the engine must not.
struct Abandon {
  static constexpr auto kType = "abandon";
};

struct SampleRequest {
  static constexpr auto kType = "sample-request";
};

/// Answers the first Figures.
struct Measure {
  static constexpr auto kType = "measure";
  double interval_seconds = 1;
};

struct ProfileRequest {
  static constexpr auto kType = "profile-request";
  int id = 0;
  double seconds = 0;
  size_t most_stacks = 0;
};

/// The first message to a Python spare: Imported::step of each import to repeat.
struct Preload {
  static constexpr auto kType = "preload";
  std::vector<std::string> steps;
  std::string program;  ///< Under a wrapper, Interpreter::description.
};

/// Makes a spare, or a halted worker, a worker of a new attempt.
struct Start {
  static constexpr auto kType = "start";
  std::vector<std::string> environment;  ///< NAME=value entries to set.
};

using Up = std::variant<Hello, Exception, Progress, Scores, Figures, Profile, Waiting, Active, WorkerSample,
                        Interpreter, Importing, Imported, Stepped, SpareLimit, ColdStart, SpareReady, Halted>;
using Down = std::variant<SampleRequest, Measure, ProfileRequest, Halt, Abandon, Preload, Start>;

/// One line, with its newline.
std::string encode(const Up& message);
std::string encode(const Down& message);

/// Nothing for a line that is malformed or of an unknown type.
std::optional<Up> decode_up(std::string_view line);
std::optional<Down> decode_down(std::string_view line);

// These are passed on as evidence.
void to_json(nlohmann::json& json, const Exception& exception);
void from_json(const nlohmann::json& json, Exception& exception);
void to_json(nlohmann::json& json, const Progress& progress);
void from_json(const nlohmann::json& json, Progress& progress);
void to_json(nlohmann::json& json, const Scores& scores);
void from_json(const nlohmann::json& json, Scores& scores);
void to_json(nlohmann::json& json, const WorkerSample& sample);
void from_json(const nlohmann::json& json, WorkerSample& sample);
void to_json(nlohmann::json& json, const Profile& profile);
void from_json(const nlohmann::json& json, Profile& profile);
void to_json(nlohmann::json& json, const ProfileRequest& request);
void from_json(const nlohmann::json& json, ProfileRequest& request);

}  // namespace dtrain::channel
