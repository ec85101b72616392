// Process groups, and DistributedDataParallel on top of them.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torchqrnn/parallel/nested.h>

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

struct DistributedOptions {
  /// Gradients are reduced in buckets of about this size, while backward goes on.
  TORCH_ARG(std::int64_t, bucket_bytes) = std::int64_t{25} << 20;
  /// Send rank 0's buffers to the others before each forward that follows a synchronised one.
  TORCH_ARG(bool, broadcast_buffers) = true;
  /// Let parameters go without a gradient. The module must then return its tensors bare or in
  /// tuples, vectors and optionals, where the wrapper can find them.
  TORCH_ARG(bool, find_unused_parameters) = false;
};

struct JoinOptions {
  /// Otherwise gradients are divided by the number of ranks that still have batches.
  TORCH_ARG(bool, divide_by_initial_world_size) = true;
  /// Raise on every rank once one has run out, as a model with collectives of its own needs.
  TORCH_ARG(bool, throw_on_early_termination) = false;
};

namespace detail {

class TrainedParameters;

/// All of DistributedDataParallel that does not depend on the module's type.
class GradientSync {
 public:
  GradientSync(std::shared_ptr<torch::nn::Module> module, ProcessGroup group,
               const DistributedOptions& options);

  void before_forward();
  /// Returns what the caller gets in place of the module's tensors.
  std::vector<at::Tensor> after_forward(std::vector<at::Tensor> results);
  void join(const std::function<void()>& train, const JoinOptions& options);

  bool enabled = true;

 private:
  at::Tensor flag(bool value) const;
  void sync_buffers(bool has_batches);
  void shadow_a_step();

  std::shared_ptr<torch::nn::Module> module_;
  ProcessGroup group_;
  DistributedOptions options_;
  std::shared_ptr<TrainedParameters> trained_;
  std::shared_ptr<c10d::Reducer> reducer_;
  std::optional<JoinOptions> join_;
  bool last_was_synchronised_ = true;
};

}  // namespace detail

/// Keeps one copy of a module per rank in step, by averaging gradients during backward.
///
/// The constructor checks that the ranks' modules agree, and gives all of them rank 0's values.
/// Move the module to its device first.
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
    if constexpr (std::is_copy_constructible_v<decltype(result)>) {
      const std::vector<at::Tensor> tensors = sync_.after_forward(detail::tensors_in(result));
      auto next = tensors.begin();
      return detail::map_tensors(result, [&](const at::Tensor&) { return *next++; });
    } else {
      sync_.after_forward({});
      return result;
    }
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

  /// Runs a training loop whose number of batches may differ between ranks. A rank that has run out
  /// adds zeros to the others' gradients, and in the end gets the weights of the last to finish.
  void join(const std::function<void()>& train, const JoinOptions& options = {}) {
    sync_.join(train, options);
  }

  std::shared_ptr<Module> module;

 private:
  detail::GradientSync sync_;
};

}  // namespace torchqrnn::parallel
