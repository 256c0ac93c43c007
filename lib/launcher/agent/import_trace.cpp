#include "import_trace.hpp"

#include <algorithm>

namespace dtrain::agent {
namespace {

constexpr size_t kMostImports = 2000;
constexpr size_t kMostPrograms = 16;

}  // namespace

bool ImportTrace::add(pid_t sender, const channel::Up& message) {
  if (const auto* interpreter = std::get_if<channel::Interpreter>(&message)) {
    if (others_.size() == kMostPrograms) others_.erase(others_.begin());
    if (!is_settled_) others_[sender] = {.interpreter = *interpreter};
    return false;
  }
  if (std::holds_alternative<channel::Importing>(message)) {
    importing_.insert(sender);
    return !stepped_;
  }
  if (const auto* imported = std::get_if<channel::Imported>(&message)) {
    importing_.erase(sender);
    add_import(sender, *imported);
    return !stepped_;
  }
  if (!std::holds_alternative<channel::Stepped>(message)) return false;
  choose(sender);
  others_.clear();
  is_settled_ = stepped_ = true;
  return true;
}

void ImportTrace::add_import(pid_t sender, const channel::Imported& imported) {
  const bool is_chosen = sender == chosen_pid_;
  if (is_chosen ? is_cut_ : !others_.contains(sender)) return;
  Program& program = is_chosen ? chosen_ : others_[sender];
  if (program.imports.size() == kMostImports) return;
  program.imports.push_back(imported);
  program.seconds += imported.seconds;
  if (program.seconds > chosen_.seconds) choose(sender);
}

void ImportTrace::choose(pid_t sender) {
  auto other = others_.extract(sender);
  if (!other) return;
  if (!is_cut_) others_[chosen_pid_] = std::move(chosen_);
  chosen_ = std::move(other.mapped());
  chosen_pid_ = sender;
  is_cut_ = false;
}

void ImportTrace::cut(size_t imports) {
  chosen_.imports.resize(std::min(chosen_.imports.size(), imports));
  chosen_.seconds = 0;
  for (const channel::Imported& imported : chosen_.imports) chosen_.seconds += imported.seconds;
  is_cut_ = true;
}

}  // namespace dtrain::agent
