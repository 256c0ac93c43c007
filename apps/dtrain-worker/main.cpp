#include "dtrain/engine/worker/worker.hpp"

int main(int argc, char** argv) { dtrain::engine::run_worker(argc, argv); }
