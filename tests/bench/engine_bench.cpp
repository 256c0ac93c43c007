// The engine's side of the measurements in bench_engine.py that a job cannot show. It prints one JSON value.
//   engine-bench all-reduce BYTES...   under dtrain launch: seconds for each size
//   engine-bench load JOB              images a second

#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include "dtrain/engine/data/loader.hpp"
#include "dtrain/engine/train/job.hpp"

using namespace dtrain::engine;

namespace {

double seconds_each(int64_t times, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < times; ++i) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
         static_cast<double>(times);
}

void time_all_reduce(std::span<char*> sizes) {
  Watch watch;
  Group group(Placement::from_environment(), {}, at::kCPU, watch);
  std::vector<double> results;
  for (const char* size : sizes) {
    const Tensor tensor = at::zeros({std::stol(size) / 4});
    const auto reduce = [&] { group.all_reduce(tensor).wait(); };
    seconds_each(2, reduce);
    results.push_back(seconds_each(std::clamp((int64_t{64} << 20) / std::stol(size), 5L, 200L), reduce));
  }
  if (group.rank() == 0) fmt::print("[{}]\n", fmt::join(results, ", "));
}

void time_loading(const char* path) {
  const Job job = Job::load(JobSource::read(path));
  const Loader::Settings settings{
      .batching = job.batching(1), .threads = *job.data.threads, .prefetch = job.data.prefetch};
  const double seconds = seconds_each(1, [&] {
    Loader loader(job.data.train, settings, job.steps());
    for (int64_t step = 0; step < job.steps(); ++step) loader.batches(step);
  });
  fmt::print("{}\n", static_cast<double>(job.epochs() * job.data.train.size) / seconds);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::string_view(argv[1]) == "load" ? time_loading(argv[2]) : time_all_reduce({argv + 2, argv + argc});
}
