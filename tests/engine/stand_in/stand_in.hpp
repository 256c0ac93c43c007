#pragma once

// A stand-in for a GPU and for NCCL, which computes on the CPU and is as strict as they are. A program
// that links it sees as many as $STAND_IN_GPUS says.

#include <cstdint>

namespace stand_in {

/// How often the host has blocked for the device, which asking whether an event has passed does not.
int64_t host_waits();

/// NCCL reports an error in this rank's next exchange of floats. Once it is aborted, that and the later ones
/// give the other ranks wrong sums, and no error.
void fail_next_exchange();

}  // namespace stand_in
