dtrain_module(sweep
  SOURCES driver.cpp plan.cpp record.cpp scheduler.cpp slots.cpp space.cpp trial_process.cpp views.cpp
  USES translate)
