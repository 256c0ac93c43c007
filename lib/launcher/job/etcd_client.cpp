#include "etcd_client.hpp"

#include <cmath>

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/binary_from_base64.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <boost/asio/connect.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::job {
namespace {

namespace iterators = boost::archive::iterators;
namespace http = boost::beast::http;
using boost::asio::ip::tcp;
using boost::system::error_code;
using nlohmann::json;
using rendezvous::EtcdCall;
using rendezvous::EtcdReply;

constexpr std::chrono::milliseconds kCallTimeout(1500);

// Keys and values travel in base64, whose padding Boost leaves to its caller.
std::string to_base64(std::string_view bytes) {
  using Encoder = iterators::base64_from_binary<iterators::transform_width<const char*, 6, 8>>;
  std::string text(Encoder(bytes.begin()), Encoder(bytes.end()));
  return text.append((3 - bytes.size() % 3) % 3, '=');
}

/// Throws Error.
std::string from_base64(std::string_view text) try {
  using Decoder = iterators::transform_width<iterators::binary_from_base64<const char*>, 8, 6>;
  if (text.size() % 4 != 0) throw iterators::dataflow_exception();
  std::string bytes(Decoder(text.begin()), Decoder(text.end()));
  bytes.resize(text.substr(0, text.find('=')).size() * 3 / 4);
  return bytes;
} catch (const iterators::dataflow_exception&) {
  throw Error("a value in its answer is not base64");
}

json condition_that(const std::string& key, const std::string& value) {
  return value.empty()
             ? json{{"key", key}, {"target", "CREATE"}, {"result", "EQUAL"}, {"create_revision", "0"}}
             : json{{"key", key}, {"target", "VALUE"}, {"result", "EQUAL"}, {"value", to_base64(value)}};
}

}  // namespace

EtcdReply EtcdClient::make(const EtcdCall& call) try {
  if (call.kind == EtcdCall::Kind::kGrant) {
    const json granted = post("/v3/lease/grant", {{"TTL", std::llround(std::ceil(call.seconds))}});
    return {.succeeded = true, .lease = granted.at("ID")};
  }
  if (call.kind == EtcdCall::Kind::kKeepAlive) {
    return {.succeeded = post("/v3/lease/keepalive", {{"ID", call.lease}}).at("result").contains("TTL")};
  }
  return transact(call);
} catch (const std::exception& error) {
  return {.problem = error.what()};
}

EtcdReply EtcdClient::transact(const EtcdCall& call) {
  json request{{"compare", json::array()}, {"success", json::array()}, {"failure", json::array()}};
  for (const auto& [key, value] : call.conditions) {
    request["compare"].push_back(condition_that(to_base64(prefix_ + key), value));
  }
  for (const auto& [key, value] : call.writes) {
    const std::string packed = to_base64(prefix_ + key);
    request["success"].push_back(
        value.empty()
            ? json{{"request_delete_range", {{"key", packed}}}}
            : json{{"request_put", {{"key", packed}, {"value", to_base64(value)}, {"lease", call.lease}}}});
  }
  for (const std::string& key : call.reads) {
    for (const char* branch : {"success", "failure"}) {
      request[branch].push_back({{"request_range", {{"key", to_base64(prefix_ + key)}}}});
    }
  }
  const json answer = post("/v3/kv/txn", request);
  EtcdReply reply{.succeeded = answer.value("succeeded", false),
                  .revision = std::stoll(answer.at("header").value("revision", "0")),
                  .own_host = own_address_};
  for (const json& response : answer.at("responses")) {
    if (!response.contains("response_range")) continue;
    reply.values.push_back(
        from_base64(response.value(json::json_pointer("/response_range/kvs/0/value"), "")));
  }
  return reply;
}

nlohmann::json EtcdClient::post(std::string_view path, const nlohmann::json& request) {
  for (size_t tries = 1;; ++tries) {
    try {
      return post_to(endpoints_.front(), path, dump_json(request));
    } catch (const Error&) {
      std::ranges::rotate(endpoints_, endpoints_.begin() + 1);
      if (tries == endpoints_.size()) throw;
    }
  }
}

nlohmann::json EtcdClient::post_to(const os::Endpoint& endpoint, std::string_view path,
                                   const std::string& body) {
  std::vector<tcp::endpoint> addresses;
  for (const os::Address& address : os::resolve(endpoint.host)) {
    addresses.emplace_back(address, endpoint.port);
  }

  http::request<http::string_body> request(http::verb::post, path, 11, body);
  request.set(http::field::host, endpoint.text());
  request.prepare_payload();
  http::response<http::string_body> response;
  boost::beast::flat_buffer buffer;

  boost::asio::io_context io;
  tcp::socket socket(io);
  error_code result;
  const auto await = [&](auto begin) {
    result = boost::asio::error::timed_out;
    begin([&](error_code error, const auto&) { result = error; });
    io.restart();
    io.run_for(kCallTimeout);
    if (result) {
      throw Error("etcd at {}: {}", endpoint.text(),
                  addresses.empty() ? "the name does not resolve" : result.message());
    }
  };
  await([&](auto done) { boost::asio::async_connect(socket, addresses, done); });
  own_address_ = socket.local_endpoint(result).address().to_string();
  await([&](auto done) { http::async_write(socket, request, done); });
  await([&](auto done) { http::async_read(socket, buffer, response, done); });

  auto reply = parse_json(response.body(), /*allow_exceptions=*/false);
  if (response.result() != http::status::ok || !reply.is_object()) {
    throw Error("etcd at {} answered {} with status {}: {:.200}", endpoint.text(), path,
                response.result_int(), response.body());
  }
  return reply;
}

}  // namespace dtrain::job
