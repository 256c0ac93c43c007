#include "dtrain/engine/config/document.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/interpreter.hpp"

namespace dtrain::engine {
namespace {

constexpr size_t kMaxValues = 200'000;
constexpr size_t kMaxText = size_t{16} << 20;
constexpr size_t kMaxDepth = 64;

/// Builds the tree from the parser's events. Aliases are copied, so every value counts against the limits.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(const std::string& source, Dialect dialect)
      : source_(source), is_foreign_(dialect == Dialect::kForeign) {}

  Node take() {
    for (Node& entry : root_.children) entry.aliased = aliased_keys_.contains(entry.key);
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (started_) refuse(mark.line + 1, "a second document starts here; a job file holds one");
    started_ = true;
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.line = mark.line + 1}, anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    const bool quoted = tag == "!" || tag.ends_with(":str");
    add({.kind = Node::Kind::kScalar,
         .text = value,
         .tag = kept_tag(tag, mark),
         .line = mark.line + 1,
         .quoted = quoted},
        anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark.line + 1, "this alias stands inside its own anchor");
    aliased_keys_.insert(found->second.top_key);
    count(found->second.node, open_.size(), mark.line + 1);
    add(found->second.node, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(Node::Kind::kList, mark, anchor).tag = tag == "!join" ? tag : kept_tag(tag, mark);
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(Node::Kind::kMap, mark, anchor).tag = kept_tag(tag, mark);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;  ///< A map's children alternate between keys and values until it closes.
    YAML::anchor_t anchor;
  };
  struct Anchor {
    Node node;
    std::string top_key;  ///< The top-level entry that it stands in.
  };

  [[noreturn]] void refuse(int line, std::string_view reason) const {
    throw UsageError("{}:{}: {}", source_, line, reason);
  }

  std::string kept_tag(const std::string& tag, const YAML::Mark& mark) const {
    static const std::set<std::string> kStandard = {"str", "int", "float", "bool", "seq", "map"};
    if (tag.size() <= 1 || (tag[0] != '!' && kStandard.contains(tag.substr(tag.rfind(':') + 1)))) return "";
    if (is_foreign_) return tag;
    refuse(mark.line + 1, fmt::format("unknown tag {}; the only tag is !join, before a list", tag));
  }

  void charge(size_t text, size_t depth, int line) {
    text_ += text;
    if (depth > kMaxDepth) refuse(line, fmt::format("values are nested more than {} deep", kMaxDepth));
    if (++values_ > kMaxValues || text_ > kMaxText) {
      refuse(line,
             fmt::format("the job is too large: with its aliases expanded it passes {} values or {} MiB",
                         kMaxValues, kMaxText >> 20));
    }
  }

  void count(const Node& copied, size_t depth, int line) {
    charge(copied.key.size() + copied.text.size(), depth, line);
    for (const Node& child : copied.children) count(child, depth + 1, line);
  }

  Node& open(Node::Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    charge(0, open_.size(), mark.line + 1);
    return open_.emplace_back(Open{.node = {.kind = kind, .line = mark.line + 1}, .anchor = anchor}).node;
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.node.kind == Node::Kind::kMap) pair_up(done.node);
    const auto is_plain = [](const Node& part) {
      return part.kind == Node::Kind::kScalar && part.tag.empty();
    };
    const bool joins =
        done.node.tag == "!join" && (!is_foreign_ || std::ranges::all_of(done.node.children, is_plain));
    add(joins ? joined(done.node) : std::move(done.node), done.anchor);
  }

  void add(Node node, YAML::anchor_t anchor) {
    charge(node.text.size(), open_.size(), node.line);
    if (anchor != YAML::NullAnchor) {
      count(node, 0, node.line);
      const bool in_entry = !open_.empty() && !open_.front().node.children.empty();
      anchors_[anchor] = {node, in_entry ? open_.front().node.children.back().text : ""};
    }
    if (open_.empty()) {
      root_ = std::move(node);
      return;
    }
    node.key = std::to_string(open_.back().node.children.size());
    open_.back().node.children.push_back(std::move(node));
  }

  Node joined(const Node& list) const {
    Node result{.kind = Node::Kind::kScalar, .line = list.line, .quoted = true};
    for (const Node& part : list.children) {
      if (part.kind != Node::Kind::kScalar) refuse(list.line, "!join takes a list of plain values");
      result.text += part.text;
    }
    return result;
  }

  void pair_up(Node& map) const {
    std::vector<Node> items = std::exchange(map.children, {});
    std::vector<Node> merged;
    std::set<std::string> keys;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const Node& key = items[i];
      Node& value = items[i + 1];
      if (key.kind != Node::Kind::kScalar) refuse(key.line, "a key must be a plain name");
      value.key = key.text;
      value.line = key.line;
      if (key.text == "<<") {
        collect_merged(std::move(value), merged);
      } else if (keys.insert(key.text).second) {
        map.children.push_back(std::move(value));
      } else if (is_foreign_) {
        *std::ranges::find(map.children, key.text, &Node::key) = std::move(value);
      } else {
        refuse(key.line, fmt::format("the key {} appears twice; keep one", key.text));
      }
    }
    for (Node& entry : merged) {
      if (keys.insert(entry.key).second) map.children.push_back(std::move(entry));
    }
  }

  void collect_merged(Node source, std::vector<Node>& entries) const {
    if (source.kind == Node::Kind::kMap) {
      std::ranges::move(source.children, std::back_inserter(entries));
    } else if (source.kind == Node::Kind::kList) {
      for (Node& map : source.children) collect_merged(std::move(map), entries);
    } else {
      refuse(source.line, "<< merges a map or a list of maps");
    }
  }

  const std::string& source_;
  bool is_foreign_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Anchor> anchors_;
  std::set<std::string> aliased_keys_;
  Node root_;
  size_t values_ = 0;
  size_t text_ = 0;
  bool started_ = false;
};

/// What an editor does not show, on the line where parsing failed or the one before it.
std::string unseen_cause(std::string_view text, int failed_line) {
  const std::vector<std::string_view> lines = split(text, '\n');
  for (int line = std::max(failed_line - 1, 0); line <= failed_line && line < std::ssize(lines); ++line) {
    if (lines[line].substr(0, lines[line].find_first_not_of(" \t")).contains("\t")) {
      return fmt::format(". Line {} is indented with a tab; use spaces", line + 1);
    }
    if (lines[line].contains("\u00a0")) {
      return fmt::format(". Line {} has a no-break space; use a plain one", line + 1);
    }
  }
  return "";
}

/// JSON escapes an emoji as two surrogates, which YAML does not know. The character itself means the same in
/// both.
std::string join_surrogates(std::string_view json) {
  constexpr size_t kPairLength = 12;
  std::string text;
  for (size_t escape = 0; (escape = json.find('\\')) != std::string_view::npos;) {
    text += json.substr(0, escape);
    json.remove_prefix(escape);
    const std::string start = to_lower(json.substr(0, 4));
    const bool pair = start >= "\\ud8" && start <= "\\udb";
    const std::string_view taken = json.substr(0, pair ? kPairLength : 2);
    text += pair ? parse_json(fmt::format("\"{}\"", taken)).get<std::string>() : std::string(taken);
    json.remove_prefix(taken.size());
  }
  return text.append(json);
}

void mark_as_override(Node& node) {
  node.line = 0;
  std::ranges::for_each(node.children, mark_as_override);
}

Node parse_override(std::string_view text, std::string_view key) {
  if (text.empty() || text == "null" || text == "~") return {};
  if (text.find_first_of("[{\"'") != 0) return {.kind = Node::Kind::kScalar, .text = std::string(text)};
  Node value = parse_document(text, fmt::format("the value of {}", key));
  mark_as_override(value);
  return value;
}

Node& descend(Node& parent, const std::string& name, std::string_view key) {
  const auto found = std::ranges::find(parent.children, name, &Node::key);
  if (found != parent.children.end()) return *found;
  if (parent.kind == Node::Kind::kList) {
    throw UsageError("cannot set {}: {} is a list of {} items, numbered from 0", key, parent.key,
                     parent.children.size());
  }
  if (parent.kind == Node::Kind::kScalar) {
    throw UsageError("cannot set {}: {} is a plain value, with no keys inside it", key, parent.key);
  }
  parent.kind = Node::Kind::kMap;
  return parent.children.emplace_back(Node{.key = name});
}

}  // namespace

const Node* Node::find(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &Node::key);
  return found == children.end() ? nullptr : &*found;
}

bool Node::uses_python() const {
  return (key == "type" && is_python_type(text)) || std::ranges::any_of(children, &Node::uses_python);
}

Node parse_document(std::string_view text, const std::string& source, Dialect dialect) {
  std::string lines = nlohmann::json::accept(text) ? join_surrogates(text) : std::string(text);
  if (!text.contains("\n")) std::ranges::replace(lines, '\r', '\n');  // YAML allows it; the parser does not.
  try {
    std::istringstream stream(lines);
    YAML::Parser parser(stream);
    TreeBuilder builder(source, dialect);
    while (parser.HandleNextDocument(builder)) {
    }
    return builder.take();
  } catch (const YAML::Exception& error) {
    throw UsageError("{}:{}: not valid YAML: {}{}", source, error.mark.line + 1, error.msg,
                     unseen_cause(lines, error.mark.line));
  }
}

void apply_override(Node& root, std::string_view assignment) {
  const size_t equals = assignment.find('=');
  const std::string_view key = assignment.substr(0, equals);
  if (equals == std::string_view::npos || key.empty() || key.starts_with('-') ||
      std::cmp_greater(std::ranges::count(key, '.'), kMaxDepth)) {
    throw UsageError(
        "cannot read the argument '{}': after the job file come only overrides such as "
        "train.epochs=1, and flags go before it",
        assignment);
  }
  Node* node = &root;
  for (const std::string_view name : split(key, '.')) {
    node->aliased = false;  // Its aliases were copied already, so a change to it has to count by itself.
    node = &descend(*node, std::string(name), key);
  }
  Node value = parse_override(assignment.substr(equals + 1), key);
  value.key = node->key;
  *node = std::move(value);
}

}  // namespace dtrain::engine
