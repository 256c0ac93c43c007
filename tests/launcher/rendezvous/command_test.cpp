#include <catch2/catch_test_macros.hpp>

#include "dtrain/launcher/rendezvous/command_digest.hpp"
#include "dtrain/launcher/rendezvous/messages.hpp"

namespace dtrain::rendezvous {
namespace {

CommandDigest command(const std::vector<std::string>& words) { return CommandDigest::of(words); }

}  // namespace

TEST_CASE("a difference between command lines is named by its flag, key or place") {
  const CommandDigest ours = command({"train.py", "--lr", "0.1", "--name=a", "seed=1", "data"});
  CHECK(ours.mismatch(ours).empty());
  CHECK(ours.mismatch(command({"other.py"})) == "the program");
  CHECK(ours.mismatch(command({"train.py", "--lr", "0.2"})) == "--lr");
  CHECK(ours.mismatch(command({"train.py", "--lr", "0.1", "--name=b"})) == "--name");
  CHECK(ours.mismatch(command({"train.py", "--lr", "0.1", "--name=a", "seed=2"})) == "seed");
  CHECK(ours.mismatch(command({"train.py", "--lr", "0.1", "--name=a", "seed=1"})) == "argument 5");
  CHECK(command({"train.py"}).mismatch(command({"train.py", "--resume"})) == "--resume");
}

TEST_CASE("a widened command matches any value where its founders differed, and only there") {
  CommandDigest pattern = command({"train.py", "--host", "a", "--lr", "1"});
  pattern.widen(command({"train.py", "--host", "b", "--lr", "1", "--verbose"}));
  CHECK(pattern.mismatch(command({"train.py", "--host", "c", "--lr", "1"})).empty());
  CHECK(pattern.mismatch(command({"train.py", "--host", "a", "--lr", "2"})) == "--lr");
}

TEST_CASE("no value crosses the wire, and a long command line takes bounded room") {
  std::vector<std::string> words{"train.py", "--token", "sesame", "key=sesame", "sesame==", "--also=sesame"};
  words.resize(100'000, "sesame");
  const CommandDigest ours = command(words);
  const std::string line = encode(Up(Join{.command = ours}));
  CHECK(!line.contains("sesame"));
  CHECK(line.size() < 20'000);
  words.back() = "other";
  CHECK_FALSE(ours.mismatch(command(words)).empty());
}

}  // namespace dtrain::rendezvous
