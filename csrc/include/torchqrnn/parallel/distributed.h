#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/arg.h>
#include <torch/nn/module.h>

#include <chrono>
#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace c10d {
class Reducer;
}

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
};

/// Whether torchrun, or something that sets the same variables, started this process.
bool is_launched_distributed();

/// This process's number on its machine, and so its GPU; 0 without a launcher.
int local_rank();

/// Joins the other ranks, as told by RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. A CUDA device
/// without an index means the GPU of `local_rank()`, and becomes the current one.
ProcessGroup init_process_group(const ProcessGroupOptions& options = {});

struct DistributedOptions {
  /// Gradients are reduced in buckets of about this size, while backward goes on.
  TORCH_ARG(std::int64_t, bucket_bytes) = std::int64_t{25} << 20;
  /// Send rank 0's buffers to the others before each synchronised forward.
  TORCH_ARG(bool, broadcast_buffers) = true;
};

namespace detail {

/// All of DistributedDataParallel that does not depend on the module's type.
class GradientSync {
 public:
  GradientSync(std::shared_ptr<torch::nn::Module> module, ProcessGroup group,
               const DistributedOptions& options);

  void before_forward();
  void after_forward();

  bool enabled = true;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  ProcessGroup group_;
  DistributedOptions options_;
  std::shared_ptr<c10d::Reducer> reducer_;
};

}  // namespace detail

/// Keeps one copy of a module per rank in step, by averaging gradients during backward.
///
/// The constructor checks that the ranks' modules agree, and gives all of them rank 0's values.
/// Move the module to its device first. Every parameter that requires a gradient must get one.
template <typename Module>
class DistributedDataParallel {
 public:
  DistributedDataParallel(std::shared_ptr<Module> module, ProcessGroup group,
                          const DistributedOptions& options = {})
      : module(module), sync_(std::move(module), std::move(group), options) {}

  DistributedDataParallel(const torch::nn::ModuleHolder<Module>& module, ProcessGroup group,
                          const DistributedOptions& options = {})
      : DistributedDataParallel(module.ptr(), std::move(group), options) {}

  /// Runs `function(module)` as a forward pass, for methods such as `stream`.
  template <typename Function>
  auto run(const Function& function) {
    sync_.before_forward();
    auto result = function(*module);
    sync_.after_forward();
    return result;
  }

  template <typename... Arguments>
  auto forward(const Arguments&... arguments) {
    return run([&](Module& inner) { return inner.forward(arguments...); });
  }

  template <typename... Arguments>
  auto operator()(const Arguments&... arguments) {
    return forward(arguments...);
  }

  /// While the result lives, forward passes accumulate their gradients on this rank alone.
  [[nodiscard]] auto no_sync() {
    return c10::make_scope_exit(
        [this, before = std::exchange(sync_.enabled, false)] { sync_.enabled = before; });
  }

  std::shared_ptr<Module> module;

 private:
  detail::GradientSync sync_;
};

}  // namespace torchqrnn::parallel
