#include "dtrain/engine/core/foreign_files.hpp"

#include <array>

#include "dtrain/common/error.hpp"

namespace dtrain::engine {
namespace {

struct Signature {
  std::string_view mark;
  std::string_view kind;
  std::string_view remedy = {};  ///< Where it does not depend on what was wanted.
  size_t offset = 0;
};

constexpr std::string_view kPickle = "a Python pickle";
constexpr auto kSignatures = std::to_array<Signature>({
    {"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with git lfs pull"},
    {"<!", "a web page", "download the file again"},
    {"<html", "a web page", "download the file again"},
    {"ustar", "a tar archive", "unpack it, and name the files that it holds", 257},
    {"PK\x03\x04", "a zip archive, such as torch.save (.pt, .pth) and numpy.savez (.npz) write"},
    {"\x80\x02", kPickle},
    {"\x80\x03", kPickle},
    {"\x80\x04", kPickle},
    {"\x80\x05", kPickle},
    {"\x89HDF", "an HDF5 file"},
    {"\x93NUMPY", "a .npy array"},
});

}  // namespace

void refuse_foreign_file(const std::filesystem::path& path, std::string_view head, std::string_view remedy) {
  for (const Signature& signature : kSignatures) {
    if (head.size() < signature.offset || !head.substr(signature.offset).starts_with(signature.mark)) {
      continue;
    }
    throw UsageError("{} is {}; {}", path.native(), signature.kind,
                     signature.remedy.empty() ? remedy : signature.remedy);
  }
}

}  // namespace dtrain::engine
