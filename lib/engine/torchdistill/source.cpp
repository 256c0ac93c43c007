#include "source.hpp"

#include <filesystem>
#include <ranges>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::engine::torchdistill {
namespace {

Json scalar_of(const Node& node) {
  if (node.quoted) return node.text;
  const std::string word = to_lower(node.text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  std::string digits = node.text;
  std::erase(digits, '_');
  if (const auto whole = parse_number<int64_t>(digits)) return *whole;
  if (const auto real = parse_number<double>(digits); real && std::isfinite(*real)) return *real;
  return node.text;
}

std::string with_home(const std::string& path) {
  return path == "~" || path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

/// Why a key that is not read changes nothing; null if it may.
const char* harmless_because(std::string_view key) {
  static const std::map<std::string_view, const char*> kReasons{
      {"num_workers", "dtrain loads ahead by itself; see data.threads"},
      {"pin_memory", "dtrain does so on a GPU"},
      {"persistent_workers", "dtrain loads ahead by itself; see data.threads"},
      {"prefetch_factor", "dtrain loads ahead by itself; see data.prefetch"},
      {"cache_output", "the teacher runs for each batch"},
      {"requires_supp", "no loss here takes supplementary data"},
      {"wrapper", "dtrain launch --nproc-per-node shares each batch among workers"},
      {"progress", "nothing is downloaded"},
      {"dst_ckpt", "the weights go to the job's output folder"}};
  const auto found = kReasons.find(key);
  return found == kReasons.end() ? nullptr : found->second;
}

bool only_defines_anchors(std::string_view key) {
  return key.starts_with('_') || key == "name" || key == "root" || key == "experiment";
}

}  // namespace

Entry::Entry(Findings& findings, const Node* node, int line, std::string key)
    : findings_(&findings), node_(node), line_(node != nullptr ? node->line : line), key_(std::move(key)) {
  findings.read.insert(node);
}

Entry::operator bool() const {
  return node_ != nullptr && (node_->kind == Node::Kind::kScalar || !node_->children.empty());
}

Entry Entry::operator[](std::string_view key) const {
  return {*findings_, node_ != nullptr ? node_->find(key) : nullptr, line_, std::string(key)};
}

Entry Entry::either(std::initializer_list<std::string_view> keys) const {
  const auto* found =
      std::ranges::find_if(keys, [&](auto key) { return node_ != nullptr && node_->find(key) != nullptr; });
  return (*this)[found == keys.end() ? *keys.begin() : *found];
}

std::vector<Entry> Entry::children() const {
  std::vector<Entry> all;
  if (node_ == nullptr) return all;
  for (const Node& child : node_->children) {
    all.push_back({*findings_, &child, line_, node_->kind == Node::Kind::kList ? key_ : child.key});
  }
  return all;
}

std::string Entry::text() const {
  if (node_ == nullptr || (node_->tag.empty() && node_->children.empty())) {
    return node_ != nullptr ? node_->text : "";
  }
  if (tag() == "!expanduser") return with_home(node_->text);
  if (tag() == "!abspath") return std::filesystem::absolute(node_->text.empty() ? "." : node_->text);
  if ((tag() != "!join" && tag() != "!pathjoin") || node_->kind != Node::Kind::kList) {
    gap(tag().empty() ? "a plain value belongs here"
                      : "dtrain cannot read this " + tag() + " without Python");
    return "";
  }
  std::filesystem::path joined;
  for (const Entry& part : children()) tag() == "!join" ? joined += part.text() : joined /= part.text();
  return tag() == "!join" ? joined.native() : with_home(joined);
}

bool Entry::flag(bool otherwise) const {
  const Json given = value();
  if (!given.is_boolean() && !given.is_null()) refuse("write True or False");
  return given.is_boolean() ? given.get<bool>() : otherwise;
}

double Entry::number(double otherwise) const {
  const Json given = value();
  if (!given.is_number() && !given.is_null()) refuse("write a number");
  return given.is_number() ? given.get<double>() : otherwise;
}

std::string Entry::imported_name() const {
  if (tag() != "!import_call" && tag() != "!import_get") return "";
  const Entry package = (*this)["package"];
  return (package ? package.text() + "." : "") + (*this)["key"].text();
}

std::string Entry::path() const {
  return (std::filesystem::current_path() / with_home(text())).lexically_normal();
}

Json Entry::value() const {
  if (node_ == nullptr || node_->kind == Node::Kind::kNull) return nullptr;
  if (tag() == "!import_call") {
    const Component call(*this);
    Json section{{"type", call.name}};
    section.update(call.arguments.arguments());
    return section;
  }
  if (const auto parts = tag() == "!getattr" ? children() : std::vector<Entry>(); parts.size() == 2) {
    // torchvision takes the names of its enumerations' members too.
    if (parts[0].imported_name().ends_with("_Weights")) return parts[1].text();
    if (parts[0].imported_name().ends_with("InterpolationMode")) {
      static const std::map<std::string, int> kPillow{
          {"NEAREST", 0}, {"LANCZOS", 1}, {"BILINEAR", 2}, {"BICUBIC", 3}};
      if (kPillow.contains(parts[1].text())) return kPillow.at(parts[1].text());
    }
  }
  if (!tag().empty()) return text();
  if (node_->kind == Node::Kind::kScalar) return scalar_of(*node_);
  if (node_->kind == Node::Kind::kMap) return arguments();
  return children() | std::views::transform(&Entry::value) | std::ranges::to<std::vector>();
}

Json Entry::arguments(std::initializer_list<std::string_view> left_out) const {
  Json all = Json::object();
  if (node_ == nullptr) return all;
  for (const Node& child : node_->children) {
    if (!std::ranges::contains(left_out, child.key)) {
      all[child.key] = Entry(*findings_, &child, line_, child.key).value();
    }
  }
  return all;
}

bool Entry::has_only(std::initializer_list<std::string_view> keys) const {
  return node_ == nullptr || std::ranges::all_of(node_->children, [&](const Node& child) {
           return child.kind == Node::Kind::kNull || std::ranges::contains(keys, child.key);
         });
}

void Entry::skip() const { std::ranges::for_each(children(), &Entry::skip); }

void Entry::add(Findings::Weight weight, std::string_view remark) const {
  findings_->remarks[weight].emplace(line_, fmt::format("{}: {}", key_, remark));
  skip();
}

void Entry::list_unread(bool is_top) const {
  for (const Node& child : node_->children) {
    const bool was_read = findings_->read.contains(&child);
    const Entry entry(*findings_, &child, line_, child.key);
    if (was_read) {
      entry.list_unread(/*is_top=*/false);
    } else if (!entry || only_defines_anchors(child.key)) {
      continue;
    } else if (const char* reason = harmless_because(child.key)) {
      entry.note(reason);
    } else if (is_top) {
      entry.note("it is no part of the training");
    } else {
      entry.gap("dtrain has nothing for it");
    }
  }
}

Component::Component(const Entry& entry)
    : name(entry.tag().empty() ? entry.either({"key", "type", "name"}).text() : entry.imported_name()),
      arguments(entry.tag().empty() ? entry.either({"kwargs", "params"}) : entry["init"]["kwargs"]) {
  if (!entry.tag().empty() && entry.tag() != "!import_call") entry.gap(entry.tag() + " would run Python");
}

}  // namespace dtrain::engine::torchdistill
