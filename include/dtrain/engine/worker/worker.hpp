#pragma once

namespace dtrain::engine {

/// The whole of a worker's main(): it trains, checks, scores or predicts, as its arguments say. Nothing
/// below it handles signals or ends the process, which this does. Register your own models, data sets and
/// losses first.
[[noreturn]] void run_worker(int argc, char** argv);

}  // namespace dtrain::engine
