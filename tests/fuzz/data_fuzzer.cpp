// One file, as each kind of data set in turn, through the transforms into a batch.

#include "dtrain/common/files.hpp"
#include "dtrain/engine/config/job_file.hpp"
#include "dtrain/engine/data/data.hpp"
#include "fuzz.hpp"
#include "scratch_folder.hpp"

namespace dtrain::engine {
namespace {

constexpr std::string_view kLabels("\0\0\x08\1\0\0\0\2\0\1", 10);
constexpr std::array kSources = {
    "type: idx, images: images/class/input.png, labels: labels",
    "type: cifar, files: images/class/input.png",
    "type: numpy, inputs: images/class/input.png, targets: images/class/input.png",
    "type: tokens, file: images/class/input.png, dtype: uint16, sequence_length: 3",
    "type: image_folder, root: images, channels: 1",
    "type: image_folder, root: images, transforms: [{type: RandomResizedCrop, size: 5}, {type: CenterCrop, "
    "size: 6}]",
};

class Jobs {
 public:
  Jobs() {
    create_directories(folder_ / "images/class");
    write_file_atomically(folder_ / "labels", kLabels);
    for (const char* source : kSources) {
      jobs_.push_back(folder_ / fmt::format("{}.yaml", jobs_.size()));
      write_file_atomically(jobs_.back(), fmt::format("train: {{{}}}", source));
    }
  }

  void run(std::string_view input) const {
    write_file_atomically(folder_ / "images/class/input.png", input);
    std::ranges::for_each(jobs_, load_or_refuse);
  }

 private:
  static void load_or_refuse(const std::filesystem::path& job) try {
    JobFile file(JobSource::read(job));
    const Split split = Data::read(file.root(), /*seed=*/0, /*channels_last=*/true, {}).train;
    if (!file.root().sound()) return;
    testing::require(split.load(std::array{int64_t{0}, split.size - 1}, /*epoch=*/0).samples == 2);
  } catch (const UsageError&) {
    return;
  }

  testing::ScratchFolder folder_;
  std::vector<std::filesystem::path> jobs_;
};

}  // namespace
}  // namespace dtrain::engine

void dtrain::testing::fuzz(std::string_view input) {
  static const engine::Jobs kJobs;
  kJobs.run(input);
}
