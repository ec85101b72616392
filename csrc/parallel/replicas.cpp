#include "parallel/replicas.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/StreamGuard.h>
#include <torchqrnn/nn/module.h>

#include <future>

namespace torchqrnn::parallel::detail {
namespace {

/// A clone whose parameters are differentiable copies of the module's.
ModulePointer replicate(const torch::nn::Module& module, at::Device device) {
  const ModulePointer replica = quiet_clone(module, device);
  if (at::GradMode::is_enabled()) {
    const auto originals = module.named_parameters();
    for (const auto& parameter : replica->named_parameters()) {
      // A tied parameter comes up twice.
      if (parameter->defined() && parameter->is_leaf()) {
        parameter->requires_grad_(false).copy_(originals[parameter.key()]);
      }
    }
  }
  return replica;
}

}  // namespace

at::Device device_of(const torch::nn::Module& module) {
  const std::vector<at::Tensor> parameters = module.parameters();
  return parameters.empty() ? at::kCPU : parameters[0].device();
}

ModulePointer quiet_clone(const torch::nn::Module& module, at::Device device) {
  const torchqrnn::detail::SkipInitialization skip;
  return module.clone(device);
}

void run_replicas(const ModulePointer& module, c10::ArrayRef<at::Device> devices,
                  const std::function<void(torch::nn::Module&, std::size_t)>& work) {
  const at::Device* home = std::ranges::find(devices, device_of(*module));
  if (devices.size() == 1 && home == devices.begin()) {
    return work(*module, 0);
  }
  std::vector<ModulePointer> replicas;
  replicas.reserve(devices.size());
  for (const at::Device& device : devices) {
    replicas.push_back(&device == home ? module : replicate(*module, device));
  }
  const at::ThreadLocalState state;
  std::vector<std::future<void>> threads;
  for (std::size_t index = 0; index < devices.size(); ++index) {
    const at::Device device = devices[index];
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    threads.push_back(std::async(std::launch::async, [&, index, stream] {
      const at::ThreadLocalStateGuard state_guard(state);
      const c10::StreamGuard stream_guard(stream);
      work(*replicas[index], index);
    }));
  }
  // If one throws, the others are still waited for, when their futures are destroyed.
  for (std::future<void>& thread : threads) {
    thread.get();
  }
}

}  // namespace torchqrnn::parallel::detail
