#include "dtrain/launcher/output/log_file.hpp"

#include <fcntl.h>

#include <limits>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"

namespace dtrain::output {
namespace {

constexpr uint64_t kSegmentsKept = 3;
constexpr double kRedrawIntervalSeconds = 10;
constexpr size_t kLongestRedrawnLine = 1 << 20;

}  // namespace

std::filesystem::path segment_path(const std::filesystem::path& log, uint64_t segment) {
  return segment == 0 ? log.native() : fmt::format("{}.{}", log.native(), segment);
}

LogFile::LogFile(std::filesystem::path path, std::optional<uint64_t> limit_bytes,
                 std::function<void(std::string)> on_error)
    : path_(std::move(path)),
      segment_bytes_(limit_bytes ? std::max<uint64_t>(*limit_bytes / kSegmentsKept, 1)
                                 : std::numeric_limits<uint64_t>::max()),
      on_error_(std::move(on_error)) {}

void LogFile::append(std::string_view text) {
  while (text.size() > segment_bytes_ - written_) {
    // End the segment with a whole line, unless the line alone would not fit in one.
    const std::string_view fits = text.substr(0, segment_bytes_ - written_);
    const size_t lines = fits.rfind('\n') + 1;
    const size_t taken = lines > 0 || written_ > 0 ? lines : fits.size();
    write(text.substr(0, taken));
    text.remove_prefix(taken);

    file_.reset();
    written_ = 0;
    if (++segment_ >= kSegmentsKept) ::unlink(segment_path(path_, segment_ - 2).c_str());
  }
  write(text);
}

void LogFile::write(std::string_view text) {
  if (!file_) {
    file_.reset(
        ::open(segment_path(path_, segment_).c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  }
  written_ += text.size();
  if ((file_ && write_all(file_.get(), text)) || !on_error_) return;
  std::exchange(on_error_, nullptr)(fmt::format("cannot write {}: {}", path_.native(), error_text()));
}

std::string RedrawThinner::feed(std::string_view text, double now) {
  std::string lines;
  while (!text.empty()) {
    if (returned_ && text.front() != '\r' && text.front() != '\n') {
      if (!last_kept_) last_kept_ = now;
      if (now - *last_kept_ >= kRedrawIntervalSeconds) {
        lines += finish();
        last_kept_ = now;
      }
      line_.clear();
    }
    const std::string_view plain = text.substr(0, text.find('\r'));
    const size_t complete = plain.rfind('\n') + 1;
    if (complete > 0) lines.append(std::exchange(line_, {})).append(plain.substr(0, complete));
    line_.append(plain.substr(complete));
    returned_ = plain.size() < text.size();
    text.remove_prefix(plain.size() + (returned_ ? 1 : 0));
  }
  if (line_.size() > kLongestRedrawnLine) lines += std::exchange(line_, {});
  return lines;
}

std::string RedrawThinner::finish() { return line_.empty() ? "" : std::exchange(line_, {}) + '\n'; }

}  // namespace dtrain::output
