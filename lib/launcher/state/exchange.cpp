#include "exchange.hpp"

#include <array>

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/store/codec.hpp"

namespace dtrain::state {
namespace {

using store::Op;

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string string_field(const std::string& text) { return bytes_of(uint64_t{text.size()}) + text; }

/// PyTorch's clients start every key with a slash, so these are no script's.
std::string key(int round, std::string_view what) {
  return string_field(fmt::format("dtrain/state/{}/{}", round, what));
}

}  // namespace

Exchange::Exchange(const Membership& membership, int cancel)
    : node_(membership.node), nodes_(membership.nodes) {
  if (nodes_ == 1) return;
  store_.emplace(Connection::dial(membership.store, cancel));
  store_->write(bytes_of(Op::kValidate) + bytes_of(store::kMagic));
}

std::vector<std::string> Exchange::gather(const std::string& line) {
  if (!store_) return {line};
  const std::string lines = key(++round_, "lines");
  const std::string done = key(round_, "done");
  store_->write(bytes_of(Op::kAppend) + lines + string_field(fmt::format("{} {}", node_, line)) +
                bytes_of(Op::kAdd) + key(round_, "count") + bytes_of(int64_t{1}));
  if (std::cmp_equal(store_->read_number(), nodes_)) {
    store_->write(bytes_of(Op::kSet) + done + string_field("1"));
    // Every node has come to this round, and so has read the last.
    for (const char* what : {"lines", "count", "done"}) {
      store_->write(bytes_of(Op::kDelete) + key(round_ - 1, what));
      store_->read_number();
    }
  }
  store_->write(bytes_of(Op::kWait) + bytes_of(uint64_t{1}) + done);
  std::array<char, 1> woken{};
  store_->read(woken);
  store_->write(bytes_of(Op::kGet) + lines);
  const uint64_t size = store_->read_number();
  if (size > store::kMaxRequestBytes) throw Error("the store's answer has {} bytes, which is too long", size);
  std::string all(size, '\0');
  store_->read(all);

  std::vector<std::string> by_node(nodes_);
  for (const std::string_view each : split(all, '\n')) {
    const auto fields = split_once(each, ' ');
    const size_t node = fields ? parse_number<size_t>(fields->first).value_or(nodes_) : nodes_;
    if (node < by_node.size()) by_node[node] = fields->second;
  }
  return by_node;
}

}  // namespace dtrain::state
