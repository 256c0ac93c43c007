dtrain_module(parallel SOURCES flat_buffers.cpp flat_parameters.cpp gradients.cpp options.cpp sharding.cpp
              USES collectives)
