dtrain_module(parallel
  SOURCES blocks.cpp flat_buffers.cpp flat_parameters.cpp full_sharding.cpp gathered_bucket.cpp gradients.cpp
          options.cpp sharding.cpp
  USES collectives models)
