#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "dtrain/common/files.hpp"
#include "dtrain/engine/config/job_file.hpp"
#include "dtrain/engine/config/patterns.hpp"
#include "scratch_folder.hpp"

namespace dtrain::engine {
namespace {

using Catch::Matchers::ContainsSubstring;

struct WrittenJob {
  explicit WrittenJob(const std::string& text, const std::vector<std::string>& overrides = {}) {
    write_file_atomically(folder / "job.yaml", text);
    file.emplace(JobSource::read(folder / "job.yaml", overrides));
  }

  testing::ScratchFolder folder;
  std::optional<JobFile> file;
};

Node parse(const std::string& text) { return parse_document(text, "job.yaml"); }

TEST_CASE("aliases, merge keys and !join are resolved") {
  const Node root = parse(
      "a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {x: 0, <<: [*a, *b]}\nr: &r /data\nd: !join [*r, /, 7]");
  CHECK(root.find("c")->find("x")->text == "0");
  CHECK(root.find("c")->find("y")->text == "2");
  CHECK(root.find("c")->find("z")->text == "4");
  CHECK(root.find("d")->text == "/data/7");
}

TEST_CASE("a byte order mark, other line ends and JSON change nothing") {
  for (const char* text :
       {"\xef\xbb\xbf# note\r\n\r\na:\r\n  b: 1\r\n", "a:\r  b: 1\r", "{\n\t\"a\": {\"b\": 1}\n}"}) {
    CHECK(parse(text).find("a")->find("b")->text == "1");
  }
}

TEST_CASE("JSON's escaped emoji is the character, and an escaped backslash stays one") {
  const Node root = parse(R"({"a": "x\ud83d\uDE00y", "b": "\\ud83d", "c": "\u00e9"})");
  CHECK(root.find("a")->text == "x\U0001F600y");
  CHECK(root.find("b")->text == R"(\ud83d)");
  CHECK(root.find("c")->text == "\u00e9");
}

TEST_CASE("documents that are ambiguous or absurd are refused") {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  std::string joins = "a0: &a0 xxxxxxxxxx\n";
  for (int i = 1; i < 40; ++i) {
    bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
    joins += fmt::format("a{0}: &a{0} !join [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  }
  CHECK_THROWS_WITH(parse(bomb), ContainsSubstring("too large"));
  CHECK_THROWS_WITH(parse(joins), ContainsSubstring("too large"));
  CHECK_THROWS_AS(parse(std::string(100000, '[')), UsageError);
  CHECK_THROWS_WITH(parse("a: &a [*a]"), ContainsSubstring("inside its own anchor"));
  CHECK_THROWS_WITH(parse("a: 1\nb: 2\na: 3"), ContainsSubstring("job.yaml:3: the key a appears twice"));
  CHECK_THROWS_WITH(parse("a: 1\n---\na: 2"), ContainsSubstring("second document"));
  CHECK_THROWS_WITH(parse("a: !!python/object x"), ContainsSubstring("unknown tag"));
  CHECK_THROWS_WITH(parse("a: 1\n b: [2"), ContainsSubstring("job.yaml:2: not valid YAML"));
  CHECK_THROWS_WITH(parse("a:\n\tb: 1\n\tc: 2"), ContainsSubstring("Line 2 is indented with a tab"));
  CHECK_THROWS_WITH(parse("a:\u00a0\n  b: 1"), ContainsSubstring("Line 1 has a no-break space"));
}

TEST_CASE("overrides reach maps and lists, and make sections") {
  Node root = parse("a: {list: [{x: 1}, {x: 2}]}\nb: 1");
  for (const char* assignment : {"a.list.1.x=5", "new.key=a b: c#d", "b=null", "c=[1, 2]"}) {
    apply_override(root, assignment);
  }
  CHECK(root.find("a")->find("list")->children[1].find("x")->text == "5");
  CHECK(root.find("new")->find("key")->text == "a b: c#d");
  CHECK(root.find("b")->kind == Node::Kind::kNull);
  CHECK(root.find("c")->children.size() == 2);
  CHECK_THROWS_WITH(apply_override(root, "a.list.2.x=1"), ContainsSubstring("a list of 2 items"));
  CHECK_THROWS_WITH(apply_override(root, "--epochs"), ContainsSubstring("train.epochs=1"));
}

TEST_CASE("all mistakes come at once, with their lines and the nearest name") {
  WrittenJob job("train:\n  epocs: 3\n  shuffle: None\n  rate: -1\n  keep: 2\n", {"train.mode=fast"});
  const Options train = job.file->root().section("train");
  train.integer("epochs", 1);
  train.flag("shuffle", true);
  train.number("rate", 1);
  train.choice("mode", "a", {"a", "b"});
  job.file->root().section("checkpoint").integer("keep", 3);
  CHECK_THROWS_WITH(
      job.file->check(),
      ContainsSubstring("5 mistakes") &&
          ContainsSubstring("job.yaml:2: train.epocs: unknown key; did you mean epochs?") &&
          ContainsSubstring(R"(job.yaml:3: train.shuffle: expected true or false, not "None")") &&
          ContainsSubstring("job.yaml:4: train.rate: expected a number from 0") &&
          ContainsSubstring("job.yaml:5: train.keep: unknown key here; it belongs in checkpoint") &&
          ContainsSubstring(R"(command line: train.mode: "fast" is not known; choose from a, b)"));
}

TEST_CASE("a key that only holds an anchor passes if the anchor is used") {
  WrittenJob job("used: &a 1\nunused: &b 2\nx: *a\n");
  job.file->root().integer("x", kRequired);
  CHECK_THROWS_WITH(job.file->check(),
                    ContainsSubstring("job.yaml:2: unused") && !ContainsSubstring("mistakes"));
}

TEST_CASE("a file and overrides give the same settings, however a value is spelt") {
  const auto settings_of = [](WrittenJob job) {
    job.file->root().number("lr", 0.5);
    job.file->root().flag("on", false);
    job.file->root().integer("n", 7);
    return job.file->settings();
  };
  CHECK(settings_of(WrittenJob("lr: 1e-3\non: True\nn: 7")) ==
        settings_of(WrittenJob("lr: 2", {"lr=0.001", "on=yes"})));
  CHECK(settings_of(WrittenJob("lr: 1e-3")) != settings_of(WrittenJob("lr: 2e-3")));
}

TEST_CASE("paths start from the job file, or on the command line from the current folder") {
  WrittenJob job("a: x\nb: x", {"b=y"});
  CHECK(job.file->root().path("a") == job.folder / "x");
  CHECK(job.file->root().path("b") == "y");
}

TEST_CASE("a pattern covers a parameter or a module above it") {
  CHECK(covers("layer1", "layer1.0.weight"));
  CHECK(covers("*.bias", "fc.bias"));
  CHECK(covers("cls_token", "cls_token"));
  CHECK_FALSE(covers("1", "10.weight"));
}

}  // namespace
}  // namespace dtrain::engine
