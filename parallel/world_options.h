// How a job's ranks compute and communicate. All ranks must pass the same options.
#pragma once

#include <chrono>
#include <cstdint>

namespace tessera {

enum class BackendKind : uint8_t {
  kAuto,  // NCCL for GPU tensors. For others, shared memory inside a host and Gloo across hosts.
  kSharedMemory,  // For all tensors. It is an error if a group cannot use it.
  kGloo,          // For all tensors, so ranks may share a GPU.
  kNccl,          // As kAuto, but it is an error if the ranks have no GPUs.
};

enum class DeviceKind : uint8_t {
  kCpu,
  kCuda,
  kAuto,  // CUDA if this build has it and any rank sees a GPU.
};

struct WorldOptions {
  BackendKind backend = BackendKind::kAuto;
  // Makes a missed Wait, an early free or a mismatched call fail reliably (see backends/checked.h).
  // It is slow, and stages GPU tensors through the host.
  bool checked = false;
  // For joining, and for any wait in a collective on any group.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  DeviceKind device = DeviceKind::kCpu;
  // If ranks would have to share a GPU, BackendKind::kAuto stages GPU tensors through the host
  // rather than fail.
  bool may_share_gpus = false;
  // A group on Gloo with more ranks than this connects only the ranks that talk to each other.
  // In a job of more, all groups of a process share one thread for their sockets.
  int max_mesh_ranks = 8;
};

}  // namespace tessera
