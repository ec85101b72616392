#pragma once

#include <torch/arg.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

namespace torchqrnn::parallel {

using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

struct ProcessGroupOptions {
  /// `device` is where this rank's model is.
  ProcessGroupOptions(at::Device device = at::kCPU) : device_(device) {}
  ProcessGroupOptions(at::DeviceType type) : device_(type) {}

  TORCH_ARG(at::Device, device);
  /// "nccl" or "gloo". By default NCCL for CUDA and Gloo for the CPU.
  TORCH_ARG(std::string, backend);
  /// How long to wait for the other ranks, at the start and in each collective.
  TORCH_ARG(std::chrono::milliseconds, timeout) = std::chrono::minutes(10);
  /// Makes a subgroup of these ranks of the launcher, numbered in this order. Only they call
  /// `init_process_group` for it, after the call for the whole group.
  TORCH_ARG(std::vector<int>, ranks);
};

/// Whether torchrun, or something that sets the same variables, started this process.
bool is_launched_distributed();

/// This process's number on its machine, and so its GPU; 0 without a launcher.
int local_rank();

/// Joins the other ranks, as told by RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. A CUDA device
/// without an index means the GPU of `local_rank()`, and becomes the current one.
ProcessGroup init_process_group(const ProcessGroupOptions& options = {});

}  // namespace torchqrnn::parallel
