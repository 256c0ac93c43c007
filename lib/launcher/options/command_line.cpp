#include "dtrain/launcher/options/command_line.hpp"

#include <array>
#include <cmath>

#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/flags.hpp"

namespace dtrain::options {
namespace {

std::string with_underscores(std::string_view name) {
  std::string spelling(name);
  std::ranges::replace(spelling, '-', '_');
  return spelling;
}

bool looks_like_flag(std::string_view word) {
  return word.size() > 1 && word.starts_with('-') && !parse_number<double>(word) &&
         (!word.contains(' ') || word.find('=') < word.find(' '));
}

std::string advice_for(std::string_view unknown_flag, std::span<const Flag> flags) {
  std::vector<std::string> names;
  for (const Flag& flag : flags) {
    if (!flag.group.empty()) names.emplace_back(flag.name);
  }
  const std::string nearest = nearest_name(std::string(unknown_flag), names);
  return nearest.empty()
             ? "The script's own flags go after its name; see `dtrain launch --help`."
             : fmt::format("Did you mean --{}? The script's own flags go after its name.", nearest);
}

bool is_spelling_of(const Flag& flag, std::string_view given) {
  const std::string name = with_underscores(flag.name);
  return name.ends_with('*') ? with_underscores(given).starts_with(name.substr(0, name.size() - 1))
                             : given == flag.name || given == name;
}

/// A prefix must match one spelling of one flag. Our own flags never make a prefix of torchrun's ambiguous,
/// and those of other launchers must be spelt out.
const Flag& flag_named(std::string_view given, std::span<const Flag> flags) {
  std::vector<std::pair<std::string, const Flag*>> matches;
  for (const Flag& flag : flags) {
    if (is_spelling_of(flag, given)) return flag;
    if (flag.origin == Flag::Origin::kAccelerate || flag.origin == Flag::Origin::kDeepSpeed) continue;
    for (const std::string& spelling : {std::string(flag.name), with_underscores(flag.name)}) {
      const bool repeat = !matches.empty() && matches.back().first == spelling;
      if (spelling.starts_with(given) && !repeat && !flag.group.empty()) {
        matches.emplace_back(spelling, &flag);
      }
    }
  }
  const auto ours = [](const auto& match) { return match.second->origin == Flag::Origin::kDtrain; };
  if (!std::ranges::all_of(matches, ours)) std::erase_if(matches, ours);
  if (matches.size() == 1) return *matches.front().second;

  if (with_underscores(given) == "use_env") {
    throw UsageError("--{}: drop it; workers always get LOCAL_RANK", given);
  }
  constexpr std::array kDeepSpeedsOwn{
      "autotuning",  "bind_core_list", "bind_cores_to_rank", "elastic_training", "enable_each_rank_log",
      "force_multi", "launcher",       "launcher_args",      "no_ssh_check",     "save_pid",
      "ssh_port"};
  if (std::ranges::contains(kDeepSpeedsOwn, with_underscores(given))) {
    throw UsageError(
        "--{}: dtrain does not take this flag of DeepSpeed's. Drop it, and see `dtrain launch --help`.",
        given);
  }
  if (with_underscores(given) == "num_accelerators") return flag_named("num-gpus", flags);
  if (matches.empty()) {
    throw UsageError("--{} is not a flag of `dtrain launch`. {}", given, advice_for(given, flags));
  }
  std::vector<std::string> names;
  std::ranges::transform(matches, std::back_inserter(names),
                         [](const auto& match) { return "--" + match.first; });
  throw UsageError("--{} is ambiguous: it could be {}. Spell it out.", given, fmt::join(names, ", "));
}

const std::string& value_after(std::span<const std::string> words, const Flag& flag) {
  if (words.size() < 2 || looks_like_flag(words[1])) {
    throw UsageError("--{} needs a value: {}",
                     flag.name.ends_with('*') ? words[0].substr(2) : std::string(flag.name), flag.value);
  }
  return words[1];
}

}  // namespace

CommandLine::CommandLine(std::span<const std::string> words, const os::Environment& environment,
                         std::span<const Flag> more)
    : flags_(std::from_range, launch_flags()) {
  flags_.append_range(more);
  while (!words.empty() && words.front() != "--" && looks_like_flag(words.front())) {
    words = words.subspan(words.front().starts_with("--") ? read_flag(words) : read_letters(words));
  }
  program_.assign(words.begin(), words.end());
  // One `--` is dropped, just before the script or just after it.
  const auto near_end = program_.begin() + std::min<ptrdiff_t>(2, std::ssize(program_));
  if (const auto dashes = std::find(program_.begin(), near_end, "--"); dashes != near_end) {
    program_.erase(dashes);
  }

  read_variables(environment);
  for (const Flag& flag : flags_) {
    const auto choices = split(flag.value, '|');
    if (choices.size() > 1 && has(flag.name) && !std::ranges::contains(choices, text(flag.name))) {
      throw error(flag.name, fmt::format("choose one of {}", fmt::join(choices, ", ")));
    }
  }
}

size_t CommandLine::read_flag(std::span<const std::string> words) {
  const std::string_view word = std::string_view(words.front()).substr(2);
  const auto joined = split_once(word, '=');
  const Flag& flag = flag_named(joined ? joined->first : word, flags_);
  if (flag.origin == Flag::Origin::kAccelerate) {
    accelerate_words_.push_back(words.front());
    if (joined || flag.value.empty()) return 1;
    accelerate_words_.push_back(value_after(words, flag));
    return 2;
  }
  Value& value = values_[std::string(flag.name)];
  if (flag.value.empty()) {
    if (joined) {
      throw UsageError("--{} is a switch and takes no value, but was given '{}'", flag.name, joined->second);
    }
    return 1;
  }
  value.text = joined ? std::string(joined->second) : value_after(words, flag);
  return joined ? 1 : 2;
}

size_t CommandLine::read_letters(std::span<const std::string> words) {
  for (std::string_view rest = std::string_view(words.front()).substr(1); !rest.empty();) {
    const auto flag = std::ranges::find(launch_flags(), rest.front(), &Flag::letter);
    if (flag == launch_flags().end()) {
      throw UsageError("{} is not a flag of `dtrain launch`. See `dtrain launch --help`.", words.front());
    }
    rest.remove_prefix(1);
    Value& value = values_[std::string(flag->name)];
    if (flag->value.empty()) continue;
    value.text =
        rest.empty() ? value_after(words, *flag) : std::string(rest.substr(rest.starts_with('=') ? 1 : 0));
    return rest.empty() ? 2 : 1;
  }
  return 1;
}

void CommandLine::read_variables(const os::Environment& environment) {
  for (const Flag& flag : launch_flags()) {
    if (flag.origin != Flag::Origin::kTorchrun) continue;
    std::string variable = "PET_" + with_underscores(flag.name);
    for (char& letter : variable) letter = static_cast<char>(std::toupper(letter));
    const auto found = environment.find(variable);
    if (found == environment.end()) continue;
    if (!flag.value.empty()) {
      set_default(flag.name, found->second, variable);
    } else if (const auto on = parse_number<int>(found->second); !on) {
      throw UsageError("{}={}: give 1 to turn it on, or 0", variable, found->second);
    } else if (*on != 0) {
      set_default(flag.name, "", variable);
    }
  }
}

std::optional<std::string> CommandLine::find(std::string_view flag) const {
  const auto found = values_.find(flag);
  return found == values_.end() ? std::nullopt : std::optional(found->second.text);
}

std::string CommandLine::text(std::string_view flag, std::string_view otherwise) const {
  return find(flag).value_or(std::string(otherwise));
}

int CommandLine::integer(std::string_view flag, int otherwise, int lowest, int highest) const {
  const auto number = has(flag) ? parse_number<int>(text(flag)) : otherwise;
  if (!number || *number < lowest || *number > highest) {
    throw error(flag, fmt::format("give a whole number from {} to {}", lowest, highest));
  }
  return *number;
}

double CommandLine::seconds(std::string_view flag, double otherwise) const {
  const auto number = has(flag) ? parse_number<double>(text(flag)) : otherwise;
  if (!number || !std::isfinite(*number) || *number < 0) {
    throw error(flag, "give a number of seconds, 0 or more");
  }
  return *number;
}

void CommandLine::set_default(std::string_view flag, std::string value, std::string source) {
  values_.try_emplace(std::string(flag), Value{std::move(value), std::move(source)});
}

std::string CommandLine::source(std::string_view flag) const {
  const auto found = values_.find(flag);
  return found == values_.end() ? "" : found->second.variable;
}

UsageError CommandLine::error(std::string_view flag, std::string_view complaint) const {
  const auto found = values_.find(flag);
  if (found == values_.end() || found->second.text.empty()) return UsageError("--{}: {}", flag, complaint);
  const Value& value = found->second;
  return value.variable.empty()
             ? UsageError("--{} {}: {}", flag, value.text, complaint)
             : UsageError("--{} {} (from {}): {}", flag, value.text, value.variable, complaint);
}

void CommandLine::require_program() const {
  if (program_.empty()) {
    throw UsageError("name a script or a job file to launch. See `dtrain launch --help`.");
  }
}

std::vector<std::string> CommandLine::words_with(const std::vector<std::string>& program) const {
  std::vector<std::string> words = accelerate_words_;
  for (const Flag& flag : launch_flags()) {
    if (!has(flag.name)) continue;
    words.push_back(flag.value.empty() ? fmt::format("--{}", flag.name)
                                       : fmt::format("--{}={}", flag.name, text(flag.name)));
  }
  words.emplace_back("--");
  words.append_range(program);
  return words;
}

}  // namespace dtrain::options
