#include "dtrain/engine/config/options.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/suggestions.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/interpreter.hpp"
#include "dtrain/engine/config/job_file.hpp"

namespace dtrain::engine {
namespace {

std::string describe(const Node& node) {
  if (node.kind == Node::Kind::kScalar) return fmt::format("{:?}", node.text.substr(0, 80));
  if (node.kind == Node::Kind::kNull) return "null";
  return node.kind == Node::Kind::kList ? "a list" : "a map";
}

std::string describe(Range range) {
  const std::string high = range.high == Range().high ? "1e15" : fmt::format("{}", range.high);
  if (range.low == kPositive.low) {
    return fmt::format("above 0 and at most {}", high);
  }
  return fmt::format("from {} to {}", range.low, high);
}

std::optional<double> parse_yaml_number(std::string text) {
  std::erase(text, '_');
  return parse_number<double>(text.starts_with('+') ? text.substr(1) : text);
}

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = to_lower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  return word == "false" || word == "no" || word == "off" ? std::optional(false) : std::nullopt;
}

nlohmann::ordered_json typed_scalar(const Node& node) {
  if (node.quoted) return node.text;
  if (const auto flag = parse_flag(node.text)) return *flag;
  const auto number = node.text.starts_with('_') ? std::nullopt : parse_yaml_number(node.text);
  if (!number || !std::isfinite(*number)) return node.text;
  if (node.text.find_first_of(".eE") != std::string::npos) return *number;
  return parse_number<int64_t>(node.text).value_or(static_cast<int64_t>(std::clamp(*number, -9e18, 9e18)));
}

nlohmann::ordered_json typed(const Node& node) {
  if (node.kind == Node::Kind::kNull) return nullptr;
  if (node.kind == Node::Kind::kScalar) return typed_scalar(node);
  const bool is_list = node.kind == Node::Kind::kList;
  auto json = is_list ? nlohmann::ordered_json::array() : nlohmann::ordered_json::object();
  for (const Node& child : node.children) (is_list ? json.emplace_back() : json[child.key]) = typed(child);
  return json;
}

double harmless(Range range) { return std::clamp(1.0, range.low, range.high); }

}  // namespace

Options::Options(JobFile& file, const Node* node, std::string name, int line)
    : file_(&file), node_(node), name_(std::move(name)), line_(line), folder_(file.path_.parent_path()) {
  if (node_ != nullptr && node_->kind != Node::Kind::kMap) {
    refuse("", fmt::format("expected a map of keys, not {}", describe(*node_)));
    node_ = nullptr;
    abandon();
  }
  file_->sections_[name_].node = node_;
}

const Node* Options::ask(const std::string& key, bool required) const {
  JobFile::Section& section = file_->sections_[name_];
  section.asked.insert(key);
  const Node* value = node_ != nullptr ? node_->find(key) : nullptr;
  if (value != nullptr && value->kind != Node::Kind::kNull) return value;
  if (required && !section.abandoned) refuse(key, "this key is required");
  return nullptr;
}

std::vector<const Node*> Options::ask_list(const std::string& key, bool required) const {
  const Node* value = ask(key, required);
  if (value == nullptr) return {};
  if (value->kind != Node::Kind::kList) return {value};
  if (required && value->children.empty()) refuse(key, "this list cannot be empty");
  std::vector<const Node*> items;
  items.reserve(value->children.size());
  for (const Node& item : value->children) items.push_back(&item);
  return items;
}

bool Options::has(const std::string& key) const { return ask(key, false) != nullptr; }

bool Options::is_null(const std::string& key) const {
  return !has(key) && node_ != nullptr && node_->find(key) != nullptr;
}

bool Options::is_list(const std::string& key) const {
  return has(key) && ask(key, false)->kind == Node::Kind::kList;
}

std::string Options::peek(const std::string& key) const { return has(key) ? ask(key, false)->text : ""; }

std::optional<std::string> Options::to_text(const std::string& key, const Node& node) const {
  if (node.kind == Node::Kind::kScalar) return node.text;
  refuse(key, fmt::format("expected a plain value, not {}", describe(node)));
  return std::nullopt;
}

double Options::to_number(const std::string& key, const Node& node, Range range, bool whole) const {
  const auto value = parse_yaml_number(node.text);
  if (value && *value >= range.low && *value <= range.high && (!whole || *value == std::floor(*value))) {
    return *value;
  }
  refuse(key, fmt::format("expected a {}number {}, not {}", whole ? "whole " : "", describe(range),
                          describe(node)));
  return harmless(range);
}

double Options::read_number(const std::string& key, std::optional<double> fallback, Range range,
                            bool whole) const {
  const Node* node = ask(key, !fallback);
  if (node == nullptr) return fallback.value_or(harmless(range));
  const double value = to_number(key, *node, range, whole);
  if (value != fallback) identify(key, fmt::to_string(value));
  return value;
}

std::vector<double> Options::read_numbers(const std::string& key, Range range, bool required,
                                          bool whole) const {
  std::vector<double> values;
  for (const Node* item : ask_list(key, required)) values.push_back(to_number(key, *item, range, whole));
  if (!values.empty()) identify(key, fmt::format("{}", fmt::join(values, ", ")));
  if (required && values.empty()) values.push_back(harmless(range));
  return values;
}

bool Options::flag(const std::string& key, bool fallback) const {
  ask(key, false);
  const Node* node = node_ != nullptr ? node_->find(key) : nullptr;
  if (node == nullptr) return fallback;
  const std::optional<bool> value = parse_flag(node->text);
  if (!value) {
    refuse(key, fmt::format("expected true or false, not {}", describe(*node)));
    return fallback;
  }
  if (*value != fallback) identify(key, fmt::to_string(*value));
  return *value;
}

int64_t Options::integer(const std::string& key, std::optional<int64_t> fallback, Range range) const {
  return static_cast<int64_t>(read_number(key, fallback, range, /*whole=*/true));
}

double Options::number(const std::string& key, std::optional<double> fallback, Range range) const {
  return read_number(key, fallback, range, /*whole=*/false);
}

std::string Options::text(const std::string& key, const std::optional<std::string>& fallback) const {
  const Node* node = ask(key, !fallback);
  const auto value = node != nullptr ? to_text(key, *node) : std::nullopt;
  if (value && value != fallback) identify(key, *value);
  return value.value_or(fallback.value_or(""));
}

std::string Options::choice(const std::string& key, const std::optional<std::string>& fallback,
                            const std::vector<std::string>& choices) const {
  const Node* node = ask(key, !fallback);
  if (node == nullptr) return fallback.value_or("");
  const auto found = std::ranges::find(choices, to_lower(node->text), to_lower);
  if (found == choices.end()) {
    const std::string advice = choices.size() <= 6 ? fmt::format("choose from {}", fmt::join(choices, ", "))
                                                   : suggest(node->text, choices);
    refuse(key, fmt::format("{} is not known; {}", describe(*node), advice));
    return fallback.value_or("");
  }
  if (*found != fallback) identify(key, *found);
  return *found;
}

std::vector<std::filesystem::path> Options::paths(const std::string& key) const {
  std::vector<std::filesystem::path> result;
  for (const Node* item : ask_list(key, /*required=*/true)) {
    const auto text = to_text(key, *item);
    if (!text) continue;
    const std::string home = variable("HOME");
    if (!home.empty() && text->starts_with("~/")) {
      result.emplace_back(home + text->substr(1));
    } else {
      result.push_back(item->line == 0 ? std::filesystem::path(*text) : folder_ / *text);
    }
  }
  return result;
}

Options Options::within(const std::filesystem::path& folder) const {
  Options moved = *this;
  moved.folder_ = folder;
  return moved;
}

std::filesystem::path Options::path(const std::string& key) const {
  const auto all = paths(key);
  if (all.size() > 1) refuse(key, "expected one path, not a list");
  return all.empty() ? std::filesystem::path() : all.front();
}

std::vector<int64_t> Options::integers(const std::string& key, Range range, bool required) const {
  const auto values = read_numbers(key, range, required, /*whole=*/true);
  return {values.begin(), values.end()};
}

std::vector<double> Options::numbers(const std::string& key, Range range, bool required) const {
  return read_numbers(key, range, required, /*whole=*/false);
}

std::vector<std::string> Options::texts(const std::string& key, bool required) const {
  std::vector<std::string> values;
  for (const Node* item : ask_list(key, required)) {
    if (auto text = to_text(key, *item)) values.push_back(std::move(*text));
  }
  if (!values.empty()) identify(key, fmt::format("{}", fmt::join(values, ", ")));
  return values;
}

Options::Pair Options::pair(const std::string& key, std::optional<Pair> fallback, Range range) const {
  const auto values = integers(key, range, !fallback);
  if (values.size() > 2) refuse(key, "expected one number, or a height and a width");
  return values.empty() ? *fallback : Pair{values.front(), values.back()};
}

Options::Pair Options::pair_with_nulls(const std::string& key, Range range) const {
  const auto items = ask_list(key, /*required=*/false);
  const auto is_null = [](const Node* item) { return item->kind == Node::Kind::kNull; };
  if (items.size() != 2 || std::ranges::none_of(items, is_null)) return pair(key, kRequired, range);
  Pair sides{};
  std::ranges::transform(items, sides.begin(), [&](const Node* item) {
    return is_null(item) ? 0 : static_cast<int64_t>(to_number(key, *item, range, /*whole=*/true));
  });
  identify(key, fmt::format("{}", fmt::join(sides, ", ")));
  return sides;
}

std::string Options::arguments(const std::vector<std::string>& reserved) const {
  auto json = nlohmann::ordered_json::object();
  for (const Node& entry : node_ != nullptr ? std::span(node_->children) : std::span<const Node>()) {
    if (std::ranges::contains(reserved, entry.key)) continue;
    ask(entry.key, /*required=*/false);
    json[entry.key] = typed(entry);
  }
  return dump_json(json);
}

std::string Options::argument(const std::string& key) const {
  return has(key) ? dump_json(typed(*ask(key, /*required=*/false))) : "null";
}

Options Options::section(const std::string& key) const {
  return {*file_, ask(key, false), name(key), line_of(key)};
}

std::vector<Options> Options::sections(const std::string& key) const {
  const Node* value = ask(key, false);
  if (value != nullptr && value->kind != Node::Kind::kList) return {section(key)};
  std::vector<Options> result;
  for (const Node* item : ask_list(key, false)) {
    result.emplace_back(*file_, item, name(key) + "." + item->key, item->line);
  }
  return result;
}

void Options::refuse(const std::string& key, const std::string& reason) const {
  file_->mistakes_.emplace(line_of(key), fmt::format("{}: {}", where(key), reason));
}

bool Options::attempt(const std::function<void()>& work) const try {
  work();
  return true;
} catch (const PythonError&) {
  throw;
} catch (const std::exception& error) {
  const std::string message = error.what();
  refuse("", message.substr(0, message.find('\n')));  // LibTorch appends a stack.
  abandon();
  return false;
}

void Options::abandon() const { file_->sections_[name_].abandoned = true; }

size_t Options::mistakes() const { return file_->mistakes_.size(); }

void Options::note(const std::string& key, const std::string& remark) const {
  file_->notes_.insert(fmt::format("{} {}", name(key), remark));
}

void Options::identify(const std::string& key, const std::string& value) const {
  file_->settings_[name(key)] = value;
}

std::string Options::name(const std::string& key) const {
  return name_.empty() || key.empty() ? name_ + key : name_ + "." + key;
}

int Options::line_of(const std::string& key) const {
  const Node* value = node_ != nullptr ? node_->find(key) : nullptr;
  return value != nullptr ? value->line : line_;
}

std::string Options::where(const std::string& key) const {
  const int line = line_of(key);
  const std::string place = line == 0 ? "command line" : fmt::format("{}:{}", file_->path_.native(), line);
  return name(key).empty() ? place : fmt::format("{}: {}", place, name(key));
}

}  // namespace dtrain::engine
