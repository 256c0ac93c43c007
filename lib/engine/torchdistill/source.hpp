#pragma once

#include <map>
#include <optional>
#include <set>

#include "dtrain/common/json.hpp"
#include "dtrain/engine/config/document.hpp"

namespace dtrain::engine::torchdistill {

using Json = nlohmann::ordered_json;

/// What reading has found. Whatever is never read is listed too, so nothing can be dropped unseen.
struct Findings {
  enum class Weight { kNote, kGap, kMistake };

  std::set<const Node*> read;
  std::map<Weight, std::set<std::pair<int, std::string>>> remarks;  ///< With their lines.
};

/// A place in the configuration, which may be missing. Getting it marks it as read.
class Entry {
 public:
  Entry(Findings& findings, const Node& node) : Entry(findings, &node, node.line, "") {}

  /// False if it is missing, null, or an empty list or map.
  explicit operator bool() const;
  Entry operator[](std::string_view key) const;
  /// The first of these keys that it has, for the two forms' names.
  Entry either(std::initializer_list<std::string_view> keys) const;
  std::vector<Entry> children() const;

  const std::string& key() const { return key_; }
  std::string tag() const { return node_ != nullptr ? node_->tag : ""; }
  std::string text() const;
  bool flag(bool otherwise) const;
  double number(double otherwise) const;
  /// The dotted name that an !import_call or an !import_get has.
  std::string imported_name() const;
  /// A path, made absolute.
  std::string path() const;

  /// With YAML 1.1's types. An !import_call becomes a section with a dotted type.
  Json value() const;
  /// All keys but those that are `left_out`, with their values.
  Json arguments(std::initializer_list<std::string_view> left_out = {}) const;
  /// Whether it has no other keys than these, apart from empty ones.
  bool has_only(std::initializer_list<std::string_view> keys) const;

  // Each of these marks all inside it as read.
  void skip() const;
  /// It is left out, and the result is the same.
  void note(std::string_view remark) const { add(Findings::Weight::kNote, remark); }
  /// It is left out, and the result differs.
  void gap(std::string_view reason) const { add(Findings::Weight::kGap, reason); }
  void refuse(std::string_view reason) const { add(Findings::Weight::kMistake, reason); }

  /// Lists all inside it that was not read.
  void list_unread(bool is_top = true) const;

 private:
  Entry(Findings& findings, const Node* node, int line, std::string key);
  void add(Findings::Weight weight, std::string_view remark) const;

  Findings* findings_;
  const Node* node_;
  int line_;
  std::string key_;
};

/// `type` and `params`, or `key` and `kwargs`, or an !import_call.
struct Component {
  explicit Component(const Entry& entry);

  std::string name;
  Entry arguments;
};

}  // namespace dtrain::engine::torchdistill
