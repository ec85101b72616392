// A module's copies on several devices, each with a thread.
#pragma once

#include <torch/nn/module.h>

#include <functional>

namespace torchqrnn::parallel::detail {

using ModulePointer = std::shared_ptr<torch::nn::Module>;

at::Device device_of(const torch::nn::Module& module);

/// A clone that uses up no random numbers.
ModulePointer quiet_clone(const torch::nn::Module& module, at::Device device);

/// Calls `work(replica, index)` for each device, in the caller's grad mode, autocast state and
/// streams. Gradients flow from the replicas to the module, which serves its own device itself.
void run_replicas(const ModulePointer& module, c10::ArrayRef<at::Device> devices,
                  const std::function<void(torch::nn::Module&, std::size_t)>& work);

}  // namespace torchqrnn::parallel::detail
