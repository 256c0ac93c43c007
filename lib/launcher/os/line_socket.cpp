#include "dtrain/launcher/os/line_socket.hpp"

#include <sys/socket.h>

#include <array>

namespace dtrain::os {

LineSocket::LineSocket(boost::asio::io_context& io, UniqueFd socket, size_t max_line_bytes)
    : socket_(io, std::move(socket)), max_line_bytes_(max_line_bytes) {}

void LineSocket::start(Handlers handlers, std::string received) {
  const auto self = shared_from_this();
  handlers_ = std::move(handlers);
  input_ = std::move(received);
  deliver_lines(0);
  watch();
}

void LineSocket::watch() {
  if (!socket_.is_open()) return;
  socket_.when_readable([this] {
    const auto self = shared_from_this();
    read_once();
    watch();
  });
}

void LineSocket::drain() {
  constexpr int kMostReads = 64;  // More than a socket holds, yet an end if the peer never pauses.
  const auto self = shared_from_this();
  for (int reads = 0; reads < kMostReads && read_once(); ++reads) {
  }
}

bool LineSocket::read_once() {
  if (!socket_.is_open() || delivering_) return false;
  std::array<char, 65536> block;
  const ssize_t count = ::read(socket_.get(), block.data(), block.size());
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) close(count == 0 ? 0 : errno);
    return false;
  }
  input_.append(block.data(), count);
  deliver_lines(input_.size() - count);
  return true;
}

void LineSocket::deliver_lines(size_t from) {
  // The caller holds one reference. If it is the last, the owner has let go and wants no more.
  const auto owned = [this] { return weak_from_this().use_count() > 1; };
  size_t start = 0;
  delivering_ = true;
  for (size_t end = 0; owned() && (end = input_.find('\n', from)) != std::string::npos; from = start) {
    if (end - start > max_line_bytes_) break;
    handlers_.on_line(std::string_view(input_).substr(start, end - start));
    start = end + 1;
  }
  delivering_ = false;
  input_.erase(0, start);
  if (!owned()) {
    socket_.close();
  } else if (input_.size() > max_line_bytes_) {
    close(EMSGSIZE);
  }
}

void LineSocket::send(std::shared_ptr<const std::string> text) {
  if (!socket_.is_open()) return;
  output_.push_back(std::move(text));
  if (output_.size() == 1) flush();
}

void LineSocket::flush() {
  while (!output_.empty()) {
    const std::string_view rest = std::string_view(*output_.front()).substr(sent_);
    const ssize_t count = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) {
      socket_.when_writable([this] { flush(); });
      return;
    }
    sent_ += count;
    if (count < 0 || std::cmp_equal(count, rest.size())) {  // The reading side reports a broken socket.
      output_.pop_front();
      sent_ = 0;
    }
  }
}

void LineSocket::close(int error) {
  socket_.close();
  output_.clear();
  if (handlers_.on_close) handlers_.on_close(error);
}

}  // namespace dtrain::os
