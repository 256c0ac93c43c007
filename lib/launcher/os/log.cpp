#include "dtrain/launcher/os/log.hpp"

#include <unistd.h>

#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::log {
namespace {

std::function<void(std::string)>& destination() {
  static std::function<void(std::string)> sink;
  return sink;
}

class Sink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    std::string line = fmt::format("dtrain: {}\n", message.payload);
    // Messages quote host names, arguments and workers' words, none of which may drive the terminal.
    std::ranges::replace_if(
        line, [](unsigned char c) { return std::iscntrl(c) && c != '\n' && c != '\t'; }, '?');
    if (destination()) {
      destination()(std::move(line));
    } else {
      write_all(STDERR_FILENO, line);
    }
  }
  void flush_() override {}
};

spdlog::logger make_logger() {
  spdlog::logger logger("dtrain", std::make_shared<Sink>());
  const auto level = spdlog::level::from_str(to_lower(variable("LOGLEVEL")));
  // An unknown name reads as `off`. Errors are always shown.
  logger.set_level(level == spdlog::level::off ? spdlog::level::info : std::min(level, spdlog::level::err));
  return logger;
}

}  // namespace

void write(Level level, const std::string& text) {
  static spdlog::logger logger = make_logger();
  logger.log(static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level)), text);
}

void redirect(std::function<void(std::string)> sink) { destination() = std::move(sink); }

}  // namespace dtrain::log
