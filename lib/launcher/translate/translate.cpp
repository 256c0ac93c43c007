#include "dtrain/launcher/translate/translate.hpp"

#include "launchers.hpp"

namespace dtrain::translate {

void apply(options::CommandLine& line, os::Environment& environment) {
  for (const auto translate : {from_accelerate, from_deepspeed}) {
    for (const auto& [name, value] : translate(line, environment)) {
      environment[name] = value;
      if (!line.has("hosts") && !line.has("hostfile")) continue;
      const std::string others = line.text("export");
      line.set("export", others.empty() ? name : fmt::format("{},{}", others, name));
    }
  }
}

}  // namespace dtrain::translate
