#include "dtrain/common/files.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "scratch_folder.hpp"

namespace dtrain {

TEST_CASE("an atomic write replaces the file and leaves no draft") {
  const testing::ScratchFolder folder;
  write_file_atomically(folder / "file", "old");
  write_file_atomically(folder / "file", "newer");
  CHECK(read_file(folder / "file") == "newer");
  CHECK(read_file(folder / "file", 3) == "new");
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("a failed write names the file and the reason") {
  const testing::ScratchFolder folder;
  CHECK_THROWS_WITH(write_file_atomically(folder / "absent/file", ""),
                    Catch::Matchers::EndsWith("absent/file: No such file or directory"));
  CHECK_FALSE(read_file(folder / "absent"));
}

}  // namespace dtrain
