#include <ATen/ATen.h>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fmt/ranges.h>

#include "catch.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/core/random.hpp"
#include "dtrain/engine/logs/metrics_log.hpp"
#include "scratch_folder.hpp"

namespace dtrain::engine {
namespace {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

const Identity kJob(Settings{{"optimizer.lr", "0.1"}});

TensorFile sample_file() {
  return {{{"bytes", at::arange(3, at::kByte)},
           {"empty", at::zeros({0, 3})},
           {"half", at::ones({}, at::kHalf)},
           {"strided", at::arange(6.0).view({2, 3}).t()}},
          {{"note", R"("checksum":")"}}};
}

std::string sealed(const TensorFile& file) {
  const EncodedFile encoded(file, /*sealed=*/true);
  return fmt::format("{}", fmt::join(encoded.parts(), ""));
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return {names.begin(), names.end()};
}

TEST_CASE("tensors come back from a file as they went in") {
  const std::string bytes = sealed(sample_file());
  CHECK(seal_is_intact(bytes));
  const TensorFile back = TensorFile::parse({bytes});
  for (const auto& [name, tensor] : sample_file().tensors) CHECK(back.tensors.at(name).equal(tensor));
  CHECK(back.metadata.at("note") == sample_file().metadata.at("note"));
}

TEST_CASE("any damage breaks the seal, and never the parser") {
  const std::string whole = sealed(sample_file());
  Random random(Purpose::kUser, {3});
  int refused = 0;
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] = static_cast<char>(changed[at] ^ (1 << random.below(8)));
    for (const std::string& damaged : {changed, whole.substr(0, at)}) {
      REQUIRE_FALSE(seal_is_intact(damaged));
      try {
        TensorFile::parse({damaged});
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  CHECK(std::cmp_greater(refused, whole.size()));
}

TEST_CASE("an infinity is saved in a buffer, and never in a trained parameter") {
  const testing::ScratchFolder scratch;
  const OutputFolder folder(scratch.path(), kJob, "", 0);
  Checkpoints checkpoints(folder, /*keep=*/1);
  TensorFile state{{{"model/w", at::full({2}, -INFINITY)}}};
  checkpoints.save(state, 1);
  checkpoints.wait();

  state.tensors["optimizer/w/step"] = at::ones({}, at::kLong);
  checkpoints.save(state, 2);
  CHECK_THROWS_AS(checkpoints.wait(), NotFinite);
  CHECK(names_in(scratch / "checkpoints") == std::vector<std::string>{"step-000000001.safetensors"});
}

TEST_CASE("a later attempt takes the output over, and the earlier one can change nothing") {
  const testing::ScratchFolder scratch;
  const OutputFolder earlier(scratch.path(), kJob, "launch", 1);
  MetricsLog stale_log(earlier, {}, /*tensorboard=*/false);
  const OutputFolder later(scratch.path(), kJob, "launch", 2);
  const MetricsLog log(later, {}, /*tensorboard=*/false);
  later.write("file", "new", Survives::kProcessDeath);

  CHECK_THROWS_WITH(earlier.write("file", "old", Survives::kProcessDeath),
                    ContainsSubstring("taken it over"));
  earlier.remove("file");
  stale_log.add({.step = 1});
  CHECK(read_file(scratch / "file") == "new");
  CHECK(read_file(scratch / "metrics.jsonl") == "");
  CHECK_THROWS_WITH(OutputFolder(scratch.path(), kJob, "launch", 0), ContainsSubstring("a later attempt"));
}

TEST_CASE("another launch, another job and a stranger's files are refused") {
  const testing::ScratchFolder scratch;
  {
    const OutputFolder live(scratch.path(), kJob, "one", 0);
    CHECK_THROWS_WITH(OutputFolder(scratch.path(), kJob, "two", 5),
                      ContainsSubstring("in use by another run"));
    live.write("model.safetensors", "", Survives::kProcessDeath);
  }
  CHECK_NOTHROW(OutputFolder(scratch.path(), kJob, "two", 0));
  CHECK_THROWS_WITH(OutputFolder(scratch.path(), Identity(Settings{{"optimizer.lr", "0.2"}}), "", 0),
                    ContainsSubstring("optimizer.lr was 0.1 and is now 0.2"));
  fs::remove(scratch / "job.json");
  CHECK_THROWS_WITH(OutputFolder(scratch.path(), kJob, "", 0),
                    ContainsSubstring("already holds model.safetensors"));
  CHECK(names_in(scratch.path()) == std::vector<std::string>{"model.safetensors"});
}

TEST_CASE("old checkpoints go only once a good new one is in place") {
  const testing::ScratchFolder scratch;
  const OutputFolder folder(scratch.path(), kJob, "", 0);
  Checkpoints checkpoints(folder, 1);
  checkpoints.save({{{"model/w", at::ones({1})}}}, 1);
  checkpoints.save({{{"model/w", at::ones({1})}}}, 2);
  checkpoints.save({{{"model/w", at::full({1}, NAN)}}}, 3);
  CHECK_THROWS_AS(checkpoints.wait(), NotFinite);
  CHECK(names_in(scratch / "checkpoints") == std::vector<std::string>{"step-000000002.safetensors"});
}

TEST_CASE("the log is cut back to the state's rows, and completed from them") {
  const testing::ScratchFolder scratch;
  const OutputFolder folder(scratch.path(), kJob, "", 0);
  const auto log_of = [&](const std::vector<Row>& latest, const std::vector<Row>& added) {
    MetricsLog log(folder, latest, /*tensorboard=*/false);
    for (const Row& row : added) log.add(row);
    return *read_file(scratch / "metrics.jsonl");
  };
  const std::vector<Row> rows{
      {.step = 1}, {.step = 2, .loss = NAN}, {.step = 2, .eval = Evaluation{}}, {.step = 3}};
  const std::string whole = log_of({}, rows);
  CHECK(log_of({rows[2]}, {rows[3]}) == whole);
  fs::resize_file(scratch / "metrics.jsonl", whole.size() - 5);
  CHECK(log_of({rows[2], rows[3]}, {}) == whole);
}

}  // namespace
}  // namespace dtrain::engine
