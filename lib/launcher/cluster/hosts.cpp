#include "dtrain/launcher/cluster/hosts.hpp"

#include <map>
#include <ranges>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

namespace dtrain::cluster {
namespace {

constexpr size_t kHostfileBytes = 1 << 20;

/// `where` begins each error.
Host make_host(std::string_view name, std::optional<std::string_view> slots, std::string_view where) {
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) || std::string_view(".-_:@%").contains(letter);
  };
  if (name.empty() || name.starts_with('-') || !std::ranges::all_of(name, allowed)) {
    throw UsageError("{}: '{:.80}' is not a host name", where, name);
  }
  Host host{std::string(name), slots ? parse_number<int>(*slots) : std::nullopt};
  if (slots && (host.slots < 1 || host.slots > rendezvous::kMaxWorkersPerNode)) {
    throw UsageError("{}: {} has '{:.20}' slots. Give a number from 1 to {}.", where, name, *slots,
                     rendezvous::kMaxWorkersPerNode);
  }
  return host;
}

/// `name`, `name:slots` or `name:slots/gpu/gpu`.
Host parse_entry(std::string_view entry, std::string_view where) {
  const size_t colon = entry.rfind(':');
  const bool has_slots = entry.starts_with('[') ? !entry.ends_with(']') : std::ranges::count(entry, ':') == 1;
  if (!has_slots || colon == std::string_view::npos) return make_host(entry, std::nullopt, where);
  const std::string_view rest = entry.substr(colon + 1);
  Host host = make_host(entry.substr(0, colon), rest.substr(0, rest.find('/')), where);
  for (const std::string_view gpu : split(rest, '/') | std::views::drop(1)) {
    host.gpus.push_back(parse_number<int>(gpu).value_or(-1));
  }
  if (!host.gpus.empty() && (std::ranges::min(host.gpus) < 0 || std::ssize(host.gpus) != host.slots)) {
    throw UsageError("{}: cannot read '{:.80}'. Give each slot a GPU's number, as in name:2/1/3.", where,
                     entry);
  }
  return host;
}

Host parse_line(std::string_view line, std::string_view where) {
  const std::string_view name = words(line).front();
  const std::string_view rest = trim(line.substr(name.size()));
  if (rest.empty()) return parse_entry(name, where);
  const auto setting = split_once(rest, '=');
  if (!setting || to_lower(trim(setting->first)) != "slots") {
    throw UsageError("{}: cannot read '{:.80}'. Write `name slots=N`.", where, line);
  }
  return make_host(name, trim(setting->second), where);
}

}  // namespace

std::vector<Host> parse_host_list(std::string_view list) {
  std::vector<Host> hosts;
  for (const std::string_view entry : split(list, ',')) hosts.push_back(parse_entry(trim(entry), "--hosts"));
  if (hosts.empty()) throw UsageError("--hosts: name at least one host, as in gpu-01:8,gpu-02:8");
  return hosts;
}

std::string host_list(const std::vector<Host>& hosts) {
  std::vector<std::string> entries;
  for (const Host& host : hosts) {
    std::string& entry = entries.emplace_back(host.name.contains(':') ? "[" + host.name + "]" : host.name);
    if (host.slots) entry += fmt::format(":{}", *host.slots);
    if (!host.gpus.empty()) entry += fmt::format("/{}", fmt::join(host.gpus, "/"));
  }
  return fmt::to_string(fmt::join(entries, ","));
}

std::vector<Host> parse_hostfile(std::string_view text, std::string_view file) {
  if (text.contains('\0')) {
    throw UsageError("{} is not UTF-8 text. Save it as that.", file);
  }
  skip(text, kByteOrderMark);
  std::vector<Host> hosts;
  std::map<std::string, int> first_lines;
  int number = 0;
  for (std::string_view line : split(text, !text.contains('\n') ? '\r' : '\n')) {
    const std::string where = fmt::format("{}:{}", file, ++number);
    line = trim(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    const Host& host = hosts.emplace_back(parse_line(line, where));
    if (const auto [first, is_new] = first_lines.emplace(to_lower(host.name), number); !is_new) {
      throw UsageError("{}: {} is already on line {}. List each host once.", where, host.name, first->second);
    }
  }
  if (hosts.empty()) throw UsageError("{} names no host. Write a line `name slots=N` for each.", file);
  return hosts;
}

std::vector<Host> read_hosts(const options::CommandLine& line) {
  if (line.has("hosts") && line.has("hostfile")) {
    throw UsageError("--hosts and --hostfile exclude each other. Give one.");
  }
  if (line.has("hosts")) return parse_host_list(line.text("hosts"));
  if (const auto file = line.find("hostfile")) {
    const auto text = read_file(*file, kHostfileBytes + 1);
    if (!text) throw line.error("hostfile", fmt::format("cannot read it: {}", error_text()));
    if (text->size() > kHostfileBytes) throw line.error("hostfile", "it is over the limit of 1 MiB");
    return parse_hostfile(*text, *file);
  }
  for (const char* flag : {"export", "ssh-command", "remote-dtrain"}) {
    if (line.has(flag)) throw line.error(flag, "it goes with --hosts or --hostfile");
  }
  return {};
}

}  // namespace dtrain::cluster
