dtrain_module(options
  SOURCES attachment.cpp command_line.cpp completion.cpp engine.cpp flags.cpp job.cpp output.cpp program.cpp
          settings.cpp slots.cpp substitute.cpp
  USES job)
