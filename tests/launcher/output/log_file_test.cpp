#include "dtrain/launcher/output/log_file.hpp"

#include <random>

#include <catch2/catch_test_macros.hpp>

#include "dtrain/common/files.hpp"
#include "scratch_folder.hpp"

namespace dtrain::output {

TEST_CASE("a slow bar keeps a redraw every ten seconds, and its last") {
  RedrawThinner thinner;
  std::string kept;
  for (int second = 0; second <= 25; ++second) kept += thinner.feed(fmt::format("\r{}%", second), second);
  CHECK(kept + thinner.finish() == "9%\n19%\n25%\n");
}

TEST_CASE("thinning does not depend on how the text is cut into reads") {
  const std::string text = "plain\nwindows\r\n\r1\r2\r3\nafter 1\rafter 2\r\r\n\nopen";
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    RedrawThinner thinner;
    std::string kept;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      kept += thinner.feed(text.substr(at, size = 1 + random() % 9), 0);
    }
    REQUIRE(kept + thinner.finish() == "plain\nwindows\n3\nafter 2\n\nopen\n");
  }
}

TEST_CASE("a bounded log keeps its first segment and its last two, cut at lines") {
  const testing::ScratchFolder folder;
  LogFile log(folder / "log", 30, {});
  log.append("one\ntwo\nthree\nfour\n");
  log.append("five\nsix\nan overlong line\nend\n");
  CHECK(read_file(folder / "log") == "one\ntwo\n");
  std::string rest;
  for (uint64_t segment = 1; segment < 10; ++segment) {
    rest += read_file(segment_path(folder / "log", segment)).value_or("");
  }
  CHECK(rest == "g line\nend\n");
}

}  // namespace dtrain::output
