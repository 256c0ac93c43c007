#include "dtrain/launcher/output/stream.hpp"

#include <algorithm>
#include <array>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/terminal.hpp"

namespace dtrain::output {
namespace {

constexpr size_t kReadBytes = 64 << 10;
constexpr size_t kTailBytes = 16 << 10;
/// A longer line is passed on in parts, which another rank's line may come between.
constexpr size_t kLongestHeldLine = 8 << 20;
constexpr double kQuietSeconds = 0.05;
/// More than any pipe holds, yet an end if a descendant never stops writing.
constexpr int kDrainReads = 64;

/// Puts the prefix before each line, and before each redraw of one.
std::string with_prefix(std::string_view text, const std::string& prefix, bool at_line_start) {
  const bool redraws = text.contains('\r');
  std::string result;
  result.reserve(text.size() + text.size() / 4);
  for (bool due = at_line_start; !text.empty();) {
    const size_t end = std::min(redraws ? text.find_first_of("\r\n") : text.find('\n'), text.size() - 1) + 1;
    const bool line_break = text.starts_with('\n') || text.starts_with("\r\n");
    if (line_break ? at_line_start && due : due && !text.starts_with('\r')) result += prefix;
    result.append(text.substr(0, end));
    at_line_start = text[end - 1] == '\n';
    due = true;
    text.remove_prefix(end);
  }
  return result;
}

}  // namespace

Stream::Stream(boost::asio::io_context& io, UniqueFd source)
    : source_(io, std::move(source)), quiet_timer_(io) {}

Stream::~Stream() {
  if (destinations_.sink != nullptr) destinations_.sink->retire(this);
}

void Stream::set_destinations(Destinations destinations) {
  flush();
  tail_.clear();
  destinations_ = std::move(destinations);
  if (!std::exchange(reading_, true)) read_later();
}

void Stream::read_later() {
  if (!source_.is_open()) return;
  for (os::Background* destination :
       {destinations_.sink != nullptr ? &destinations_.sink->writer() : nullptr, destinations_.disk}) {
    if (destination != nullptr && destination->backed_up()) {
      destination->then(lifetime_.guard([this] { read_later(); }));
      return;
    }
  }
  source_.when_readable([this] {
    read_once();
    read_later();
  });
}

bool Stream::read_once() {
  if (!source_.is_open()) return false;
  std::array<char, kReadBytes> block;
  const ssize_t count = ::read(source_.get(), block.data(), block.size());
  if (count <= 0) {
    if (count < 0 && errno == EAGAIN) return false;
    source_.close();  // A terminal's end is EIO.
    flush();
    return false;
  }
  const auto bytes = std::make_shared<const std::string>(block.data(), count);
  bytes_read_ += count;
  store(bytes);
  remember(*bytes);
  if (destinations_.sink != nullptr) {
    assemble(*bytes);
  } else if (destinations_.debugger_sink != nullptr) {
    reveal_debugger();
  }
  return true;
}

void Stream::drain() {
  for (int reads = 0; reads < kDrainReads && read_once(); ++reads) {
  }
}

UniqueFd Stream::finish() {
  drain();
  flush();
  return source_.is_open() ? source_.release() : UniqueFd();
}

void Stream::store(const std::shared_ptr<const std::string>& bytes) {
  if (!destinations_.exact && !destinations_.kept) return;
  destinations_.disk->run(
      [bytes, exact = destinations_.exact, kept = destinations_.kept, thinner = thinner_] {
        if (exact) exact->append(*bytes);
        if (kept) kept->append(thinner->feed(*bytes, monotonic_seconds()));
      },
      bytes->size());
}

void Stream::remember(std::string_view bytes) {
  // One byte more than is shown tells whether the first line is whole.
  if (bytes.size() > kTailBytes) tail_.clear();
  tail_.append(bytes.substr(bytes.size() - std::min(bytes.size(), kTailBytes + 1)));
  if (tail_.size() > 2 * kTailBytes) tail_.erase(0, tail_.size() - kTailBytes - 1);
}

std::string Stream::tail() const {
  if (tail_.size() <= kTailBytes) return tail_;
  const size_t start = tail_.size() - kTailBytes;
  const size_t line_break = tail_.find_first_of("\r\n", start - 1);
  return tail_.substr(line_break >= tail_.size() - 1 ? start : line_break + 1);
}

void Stream::reveal_debugger() {
  if (!tail_.ends_with("(Pdb) ") && !tail_.ends_with("ipdb> ")) return;
  destinations_.sink = destinations_.debugger_sink;
  // From the line that says where it has stopped, if there is one.
  assemble(std::string_view(tail_).substr(std::min(tail_.rfind("\n> "), tail_.rfind('\n')) + 1));
}

void Stream::assemble(std::string_view bytes) {
  if (const size_t complete = bytes.rfind('\n') + 1; complete > 0) {
    quiet_timer_.cancel();
    show(std::exchange(unfinished_, {}).append(bytes.substr(0, complete)));
    bytes.remove_prefix(complete);
  }
  unfinished_.append(bytes);
  if (unfinished_.empty()) return;
  if (unfinished_.size() > kLongestHeldLine || destinations_.sink->line_is_open_for(this)) {
    show(std::exchange(unfinished_, {}));
  } else if (!quiet_timer_.pending() && (destinations_.interactive || bytes.contains('\r'))) {
    quiet_timer_.set(kQuietSeconds, [this] {
      drain();  // The quiet may be ours, if a destination held us back.
      if (!quiet_timer_.pending()) show(std::exchange(unfinished_, {}));
    });
  }
}

void Stream::show(std::string text) {
  if (destinations_.intercept) destinations_.intercept(text);
  if (text.empty()) return;
  if (destinations_.filtered) filter(text);
  if (!destinations_.prefix.empty()) {
    text = with_prefix(text, destinations_.prefix, !destinations_.sink->line_is_open_for(this));
  }
  destinations_.sink->write(this, std::move(text));
}

void Stream::filter(std::string_view lines) {
  std::string matches;
  if (lines.ends_with('\n')) lines.remove_suffix(1);
  for (const std::string_view line : split(lines, '\n')) {
    const auto occurs = [&](const std::string& wanted) { return line.contains(wanted); };
    if (std::ranges::any_of(destinations_.filters, occurs)) {
      matches.append(destinations_.prefix).append(line) += '\n';
    }
  }
  const size_t size = matches.size();
  if (size > 0) {
    destinations_.disk->run(
        [file = destinations_.filtered, matches = std::move(matches)] { file->append(matches); }, size);
  }
}

void Stream::flush() {
  quiet_timer_.cancel();
  if (!unfinished_.empty()) show(std::exchange(unfinished_, {}));
  if (!destinations_.kept || tail_.empty() || tail_.ends_with('\n')) return;
  destinations_.disk->run(
      [kept = destinations_.kept, thinner = thinner_] { kept->append(thinner->finish()); });
}

void Stream::match_window_size() {
  if (destinations_.sink != nullptr) os::copy_window_size(destinations_.sink->fd(), source_.get());
}

}  // namespace dtrain::output
