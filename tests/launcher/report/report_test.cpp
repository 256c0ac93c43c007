#include <algorithm>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/rendering/html.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "job.hpp"

namespace dtrain::report {
namespace {

using Catch::Matchers::ContainsSubstring;

Job corrupt_shard(const std::string& message = "ValueError: corrupt shard 17") {
  Job job(4);
  job[2].gpu = "2";
  job[2].stderr_tail = "reading shard 17\n";
  job.raises(2, message);
  job.raises(0, kLostPeer);
  job.raises(1, kLostPeer);
  job.stop(3);
  return job;
}

Report failed(std::vector<Attempt> attempts) {
  const auto restarts = static_cast<int>(attempts.size()) - 1;
  return {.run = "20270102-130501-a3f9",
          .command = "train.py",
          .seconds = 192,
          .outcome = Outcome::kFailed,
          .exit_code = 1,
          .max_restarts = restarts,
          .attempts = std::move(attempts)};
}

}  // namespace

TEST_CASE("the summary names the cause, then its effects") {
  CHECK(summary(failed({corrupt_shard().attempt(0), corrupt_shard().attempt(1)}), /*colour=*/false) ==
        R"(dtrain: job failed after 3m12s (attempt 2 of 2)

  Root cause   rank 2 on gpu-00 (GPU 2, pid 4002) raised an exception
               ValueError: corrupt shard 17
                 train.py:88 in main
  Then         ranks 0-1 lost their connection to it; dtrain stopped rank 3
  More         dtrain inspect 20270102-130501-a3f9
)");
}

TEST_CASE("a report reads back as it was written, even with bytes that are not UTF-8") {
  const std::string stored = write_report(failed({corrupt_shard("OSError: \xff\xfe").attempt()}));
  CHECK(write_report(read_report(stored)) == stored);
  CHECK_THROWS_WITH(read_report(R"({"format": 2, "attempts": []})"), ContainsSubstring("upgrade dtrain"));
  CHECK_THROWS_WITH(read_report(stored.substr(0, 100)), ContainsSubstring("not a whole dtrain report"));
}

TEST_CASE("a worker's text stays text on a terminal and on the page") {
  const Report report = failed({corrupt_shard("E: <script>\x1b]0;title\x07\xc2\x9b\x1b[31mred").attempt()});
  for (const std::string& text :
       {details(report, /*colour=*/false), rank_details(report, 2, {}), html_page(report)}) {
    CHECK_THAT(text, ContainsSubstring(R"(\x1b]0;title\x07\x9bred)"));
    CHECK_THAT(text, !ContainsSubstring("\x1b"));
  }
  CHECK_THAT(html_page(report), !ContainsSubstring("<script"));
}

TEST_CASE("a thousand restarts make a small report, and fold into one line") {
  Job job = corrupt_shard();
  for (const int rank : {0, 1, 2, 3}) job[rank].stderr_tail.assign(16384, 'x');
  std::vector<Attempt> attempts(1001, job.attempt());
  for (int number = 0; number < 1001; ++number) attempts[number].attempt = number;
  const std::string stored = write_report(failed(attempts));
  CHECK(stored.size() < 1'500'000);
  const Report report = read_report(stored);
  CHECK(report.attempts.size() == 1001);
  CHECK_THAT(details(report, /*colour=*/false), ContainsSubstring("attempts 1-1001"));
  CHECK_THAT(rank_details(report, 2, 1), ContainsSubstring("line 88"));
  CHECK_THROWS_WITH(rank_details(report, 2, 500), ContainsSubstring("dtrain logs"));
  CHECK_THROWS_WITH(rank_details(report, 4, {}), ContainsSubstring("had 4 ranks"));
}

TEST_CASE("a long job's report drops its middle attempts, and keeps their totals") {
  Attempt attempt = corrupt_shard().attempt();
  attempt.lost_seconds = 2;
  Report report = failed({});
  for (attempt.attempt = 0; attempt.attempt < 1000; ++attempt.attempt) {
    report.attempts.push_back(attempt);
    drop_middle_attempts(report);
  }
  report = read_report(write_report(report));
  CHECK(report.attempts.size() == 200);
  CHECK(report.dropped.lost_seconds == 1600);
  for (const char* line :
       {"attempts 1-50 ", "attempts 851-1000 ", "800 ended by exception\n    attempts 851"}) {
    CHECK_THAT(details(report, /*colour=*/false), ContainsSubstring(line));
  }
  CHECK_THAT(html_page(report), ContainsSubstring("800 attempts in between"));
  CHECK_THROWS_WITH(rank_details(report, 2, 500), ContainsSubstring("not in this report"));
}

TEST_CASE("the summary of 16,384 ranks that fail in many ways fits one screen") {
  Job job(16384);
  for (int rank = 0; rank < 16384; ++rank) {
    job.raises(rank, rank % 2 == 0 ? kLostPeer : "KeyError: " + std::string(1 + rank % 50, 'k'));
  }
  const Report report = failed({job.attempt()});
  CHECK(std::ranges::count(summary(report, /*colour=*/false), '\n') <= 24);
  CHECK(report.attempts[0].diagnosis.victims.size() == 8192);
  CHECK(write_report(report).size() < 1'000'000);
}

TEST_CASE("identical stacks are folded, and the odd one comes last") {
  Job job(4);
  for (const int rank : {0, 2, 3}) job.waits(rank, "all_reduce", 5);
  job.works(1, 4);
  const std::string text = folded_stacks(job.evidence);
  CHECK(text.starts_with("ranks 0, 2-3: waiting in all_reduce\n"));
  CHECK(text.ends_with("rank 1: running\n      File \"/job/data.py\", line 41, in prepare\n"));
}

TEST_CASE("ranks and durations are written briefly") {
  CHECK(name_ranks({7, 0, 1, 2, 3}) == "ranks 0-3, 7");
  CHECK(name_ranks({0, 2, 4, 6, 8, 10, 12, 14, 16, 18}) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
  CHECK(duration_text(0.44) == "0.4s");
  CHECK(duration_text(59.7) == "1m00s");
  CHECK(duration_text(7500) == "2h05m");
}

}  // namespace dtrain::report
