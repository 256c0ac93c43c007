#pragma once

// A stand-in for a GPU and for NCCL, which computes on the CPU and is as strict as they are.

#include <cstdint>

namespace stand_in {

/// Makes the engine see that many GPUs.
void install(int gpus);

/// How often the host has blocked for the device, which asking whether an event has passed does not.
int64_t host_waits();

/// NCCL reports an error in this rank's next exchange of floats. Once it is aborted, that and the later ones
/// give the other ranks wrong sums, and no error.
void fail_next_exchange();

/// Keeps a device tensor's memory for a kernel that has yet to run, even if its storage is emptied.
std::shared_ptr<void> share_memory(const at::Tensor& tensor);

}  // namespace stand_in
