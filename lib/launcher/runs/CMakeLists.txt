dtrain_module(runs
  SOURCES control.cpp logs.cpp origin.cpp profile_view.cpp registry.cpp run.cpp run_recorder.cpp runs_view.cpp
          series_writer.cpp status_view.cpp table.cpp top_view.cpp
  USES output rendering)
