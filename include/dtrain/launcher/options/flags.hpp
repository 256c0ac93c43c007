#pragma once

#include <span>
#include <string>
#include <string_view>

namespace dtrain::options {

/// One flag of `dtrain launch`.
struct Flag {
  enum class Origin {
    kTorchrun,  ///< PET_<NAME> supplies its default.
    kTorchrunNoPet,
    kDtrain,
    kDeepSpeed,
    kAccelerate,  ///< Passed on to it as it was written. A name that ends in `*` stands for several.
  };

  std::string_view name;   ///< With dashes between its words and none in front.
  std::string_view value;  ///< What help calls its value; empty for a switch. Choices are joined by `|`.
  std::string_view group;  ///< Empty hides it from help.
  std::string_view help;
  Origin origin = Origin::kTorchrun;
  char letter = 0;
};

std::span<const Flag> launch_flags();

/// A script that makes the shell complete dtrain's commands and flags. `shell` is bash, zsh or tcsh.
std::string completion_script(std::string_view shell, std::span<const std::string> commands);

}  // namespace dtrain::options
