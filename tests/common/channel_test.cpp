#include "dtrain/common/channel.hpp"

#include <catch2/catch_test_macros.hpp>

namespace dtrain::channel {

TEST_CASE("a message survives the channel on one line") {
  const std::string line =
      encode(WorkerSample{.stack = "a\nb",
                          .waiting = true,
                          .collectives = {{.name = "barrier", .sequence = 7, .members = {1, 3}}}});
  CHECK(line.find('\n') == line.size() - 1);
  const auto sample = std::get<WorkerSample>(decode_up(line).value());
  CHECK(sample.stack == "a\nb");
  CHECK(sample.collectives.at(0).sequence == 7);
  CHECK(sample.collectives.at(0).members == std::vector{1, 3});
  CHECK(std::holds_alternative<SampleRequest>(decode_down(encode(SampleRequest{})).value()));
}

TEST_CASE("bytes that are not UTF-8 are replaced") {
  const auto decoded = decode_up(encode(Exception{.message = "bad \xff"}));
  CHECK(std::get<Exception>(decoded.value()).message == "bad \uFFFD");
}

TEST_CASE("a malformed line is no message") {
  for (const char* line : {"", "{", "[]", R"({"type": 3})", R"({"type": "other"})",
                           R"({"type": "waiting", "seconds": "soon"})"}) {
    CHECK_FALSE(decode_up(line));
  }
}

TEST_CASE("a number is read only into a field that it fits") {
  const auto with_signal = [](const std::string& number) {
    return decode_up(R"({"type": "hello", "stack_signal": )" + number + "}");
  };
  CHECK(std::get<Hello>(with_signal("-2147483648").value()).stack_signal == -2147483648);
  for (const char* number : {"2147483648", "-2147483649", "18446744073709551615", "1e300", "1.5", "true"}) {
    CHECK_FALSE(with_signal(number));
  }
}

}  // namespace dtrain::channel
