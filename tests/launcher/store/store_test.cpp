// The store without PyTorch: tests/e2e/store compares it with PyTorch's own through the real client.

#include <array>
#include <random>
#include <thread>

#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <catch2/catch_test_macros.hpp>

#include "dtrain/launcher/store/server.hpp"
#include "launcher/store/key_space.hpp"
#include "wire.hpp"

namespace dtrain::store {
namespace {

using namespace wire;
using namespace std::string_literals;
namespace asio = boost::asio;
using asio::ip::tcp;

const std::string kReleased = "\0"s;

std::string drain(Replies& replies, size_t step = SIZE_MAX) {
  std::string sent;
  while (replies.size() > 0) {
    std::array<std::string_view, 3> pieces;
    std::string next;
    const size_t count = replies.peek(pieces);
    for (size_t index = 0; index < count; ++index) next += pieces[index];
    next.resize(std::min(next.size(), step));
    replies.consume(next.size());
    sent += next;
  }
  return sent;
}

/// A client of a key space, with no socket between them.
struct Caller : Client {
  explicit Caller(KeySpace& space) : keys(space) { send(hello()); }
  ~Caller() { keys.cancel_wait(*this); }

  /// The replies so far, or "refused".
  std::string send(std::string_view input) {
    for (Request request; !input.empty(); input.remove_prefix(decoder.size())) {
      REQUIRE(decoder.decode(input, request) == Decoded::kRequest);
      if (!keys.execute(*this, request)) return "refused";
    }
    return drain(replies);
  }

  KeySpace& keys;
  Decoder decoder;
};

KeySpace key_space(size_t max_bytes = 1 << 20) {
  return {max_bytes, [](Client&) {}};
}

Decoded decode_after_hello(std::string_view input) {
  Decoder decoder;
  Request request;
  decoder.decode(hello(), request);
  return decoder.decode(input, request);
}

/// A server on its own thread, and blocking clients.
class Rig {
 public:
  explicit Rig(Limits limits = {}, Server::ForeignHandler on_foreign = {})
      : server_(io_, std::move(on_foreign), limits) {
    tcp::acceptor acceptor(io_, {asio::ip::address_v4::loopback(), 0});
    address_ = acceptor.local_endpoint();
    server_.serve(std::move(acceptor));
    thread_ = std::thread([this] { io_.run(); });
  }
  ~Rig() {
    io_.stop();
    thread_.join();
  }

  tcp::socket connect(const std::string& first_bytes) {
    tcp::socket socket(client_io_);
    socket.connect(address_);
    boost::system::error_code closed;
    asio::write(socket, asio::buffer(first_bytes), closed);
    return socket;
  }

  void post_reset() {
    asio::post(io_, [this] { server_.reset(); });
  }

 private:
  asio::io_context io_;
  asio::io_context client_io_;
  Server server_;
  tcp::endpoint address_;
  std::thread thread_;
};

/// The next `count` bytes after sending `request`; fewer if the server closes the connection.
std::string ask(tcp::socket& socket, const std::string& request, size_t count) {
  boost::system::error_code closed;
  asio::write(socket, asio::buffer(request), closed);
  std::string reply(count, '\0');
  reply.resize(asio::read(socket, asio::buffer(reply), closed));
  return reply;
}

}  // namespace

TEST_CASE("a request decodes the same when it arrives a byte at a time") {
  const std::string input = op(Op::kMultiSet) + i64(2) + str("a") + str("") + str("key") + str("value");
  Decoder decoder;
  Request request;
  for (const std::string& whole : {hello(), input}) {
    for (size_t length = 0; length < whole.size(); ++length) {
      REQUIRE(decoder.decode(whole.substr(0, length), request) == Decoded::kIncomplete);
      REQUIRE(decoder.size() > length);
      REQUIRE(decoder.size() <= whole.size());
    }
    REQUIRE(decoder.decode(whole, request) == Decoded::kRequest);
    CHECK(request.strings.size() == (whole == input ? 4 : 0));
  }
  REQUIRE(decoder.decode(input, request) == Decoded::kRequest);
  CHECK(request.strings == std::vector<std::string_view>{"a", "", "key", "value"});
}

TEST_CASE("a length past a limit is refused before its bytes arrive") {
  CHECK(decode_after_hello(op(Op::kGet) + i64(kMaxKeyBytes)) == Decoded::kIncomplete);
  CHECK(decode_after_hello(op(Op::kGet) + i64(kMaxKeyBytes + 1)) == Decoded::kInvalid);
  CHECK(decode_after_hello(op(Op::kSet) + str("k") + i64(kMaxValueBytes)) == Decoded::kIncomplete);
  CHECK(decode_after_hello(op(Op::kSet) + str("k") + i64(kMaxValueBytes + 1)) == Decoded::kInvalid);
  CHECK(decode_after_hello(op(Op::kSet) + str("k") + i64(-1)) == Decoded::kInvalid);
  CHECK(decode_after_hello(op(Op::kWait) + i64(kMaxKeysPerRequest + 1)) == Decoded::kInvalid);
  CHECK(decode_after_hello(hello()) == Decoded::kInvalid);
  CHECK(decode_after_hello("\x13") == Decoded::kInvalid);
}

TEST_CASE("code 8 of an old client is an append if more follows its key, and else a delete") {
  const std::string start = "\x08" + str("key");
  Request request;
  Decoder appending;
  REQUIRE(appending.decode(start, request) == Decoded::kAmbiguous);
  REQUIRE(appending.decode(start + str("more"), request) == Decoded::kRequest);
  CHECK(request.op == Op::kAppend);
  CHECK(appending.decode(start, request) == Decoded::kIncomplete);

  Decoder deleting;
  REQUIRE(deleting.decode(start, request) == Decoded::kAmbiguous);
  deleting.assume_delete();
  REQUIRE(deleting.decode(start, request) == Decoded::kRequest);
  CHECK(request.op == Op::kDelete);
}

TEST_CASE("replies come out in order however the socket cuts them") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int round = 0; round < 200; ++round) {
    Replies replies;
    std::string expected;
    for (int count = 0; count < 8; ++count) {
      const auto text = std::make_shared<const std::string>(random() % 3000, 'a' + count);
      replies.put_string(text);
      expected += str(*text);
    }
    REQUIRE(drain(replies, 1 + random() % 4000) == expected);
  }
}

TEST_CASE("a wait ends when its last key arrives, and not after it was cancelled") {
  KeySpace keys = key_space();
  Caller waiter(keys);
  Caller writer(keys);
  CHECK(waiter.send(op(Op::kWait) + i64(3) + str("a") + str("b") + str("a")).empty());
  writer.send(set("a", "1"));
  CHECK(waiter.send("").empty());
  writer.send(add("b", 1));
  CHECK(waiter.send("") == kReleased);

  CHECK(waiter.send(wait("c") + op(Op::kCancelWait)) == "\x01");
  writer.send(set("c", ""));
  CHECK(waiter.send("").empty());
}

TEST_CASE("a failed compare-set wakes nobody, and reading a barrier does not release it") {
  KeySpace keys = key_space();
  Caller waiter(keys);
  Caller other(keys);
  waiter.send(wait("k"));
  CHECK(other.send(op(Op::kCompareSet) + str("k") + str("old") + str("new")) == str("old"));
  CHECK(waiter.send(barrier("b", 2)).empty());
  CHECK(other.send(add("b", 0)) == i64(1));
  CHECK(waiter.send("").empty());
  CHECK(other.send(barrier("b", 2)) == kReleased);
  CHECK(waiter.send("") == kReleased);
}

TEST_CASE("a push wakes the longest waiter only") {
  KeySpace keys = key_space();
  Caller first(keys);
  Caller second(keys);
  Caller producer(keys);
  first.send(wait("q"));
  second.send(wait("q"));
  producer.send(op(Op::kQueuePush) + str("q") + str("x"));
  CHECK(second.send("").empty());
  CHECK(first.send(op(Op::kQueuePop) + str("q")) == kReleased + i64(1) + str("x"));
  producer.send(op(Op::kQueuePush) + str("q") + str("y"));
  CHECK(second.send("") == kReleased);
}

TEST_CASE("a value that is being sent does not change under the reader") {
  KeySpace keys = key_space();
  Caller writer(keys);
  const std::string value(5000, 'v');
  writer.send(set("k", value));
  Client reader;
  keys.execute(reader, {.op = Op::kGet, .strings = {"k"}});
  writer.send(op(Op::kAppend) + str("k") + str("more"));
  CHECK(keys.lingering_bytes() == value.size());
  CHECK(drain(reader.replies) == str(value));
  CHECK(keys.lingering_bytes() == 0);
}

TEST_CASE("one client cannot fill the store, and what is deleted or consumed is room again") {
  KeySpace keys = key_space(100'000);
  Caller greedy(keys);
  Caller other(keys);
  const std::string value(30'000, 'v');
  CHECK(greedy.send(set("a", value)).empty());
  CHECK(greedy.send(set("b", value)) == "refused");
  CHECK(other.send(op(Op::kDelete) + str("a")) == i64(1));
  for (int round = 0; round < 10; ++round) {
    Caller consumer(keys);
    CHECK(other.send(op(Op::kQueuePush) + str("q") + str(value.substr(10'000))).empty());
    CHECK(consumer.send(op(Op::kQueuePop) + str("q")).size() == 20'016);
  }
}

TEST_CASE("a reset empties the store and drops its clients, but not a connection that has said nothing") {
  Rig rig;
  tcp::socket silent = rig.connect("");
  tcp::socket client = rig.connect(hello() + set("k", "v"));
  REQUIRE(ask(client, get("k"), 9) == str("v"));
  rig.post_reset();
  CHECK(ask(client, "", 1).empty());
  CHECK(ask(silent, hello() + get("k"), 8) == str(""));
}

TEST_CASE("a connection that opens with a brace is handed over with its bytes") {
  Rig rig({}, [](tcp::socket socket, const std::string& first_bytes) {
    asio::write(socket, asio::buffer(first_bytes));
  });
  tcp::socket foreign = rig.connect("{}\n");
  CHECK(ask(foreign, "", 10) == "{}\n");
}

TEST_CASE("past the buffer limit, stalled heavy connections are closed and light ones are kept") {
  Rig rig({.buffered_bytes = 3 << 20});
  tcp::socket waiter = rig.connect(hello() + wait("k"));
  tcp::socket stalest = rig.connect(hello());
  REQUIRE(ask(stalest, ping() + op(Op::kSet) + str("a") + i64(2 << 20), 4) == "ping");
  tcp::socket active = rig.connect(hello());
  CHECK(ask(active, ping() + set("k", std::string(2 << 20, 'v')), 4) == "ping");
  CHECK(ask(stalest, "", 1).empty());
  CHECK(ask(waiter, "", 1) == kReleased);
}

TEST_CASE("a client that reads late still gets every reply") {
  Rig rig;
  const std::string value(1 << 20, 'v');
  std::string requests = hello() + set("k", value);
  std::string expected;
  for (int count = 0; count < 40; ++count) {
    requests += get("k") + add("n", 1);
    expected += str(value) + i64(count + 1);
  }
  tcp::socket client = rig.connect(requests);
  const bool same = ask(client, "", expected.size()) == expected;
  CHECK(same);
}

}  // namespace dtrain::store
