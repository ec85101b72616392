// Places a Pipeline's layers. ops/stack/pipeline.cpp runs them.
#include <torchqrnn/parallel/model_parallel.h>

#include "ops/stack/stack.h"
#include "parallel/shared.h"

namespace torchqrnn::parallel::detail {

std::vector<std::int64_t> assign_layers(const std::vector<std::vector<at::Tensor>>& layers,
                                        std::int64_t devices) {
  const std::vector<std::int64_t> bounds = ops::even_bounds(std::ssize(layers), devices);
  std::vector<std::int64_t> homes;
  std::unordered_map<const c10::TensorImpl*, std::int64_t> first_users;
  for (std::int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    homes.push_back(std::ranges::upper_bound(bounds, layer) - bounds.begin() - 1);
    for (const at::Tensor& tensor : layers[layer]) {
      if (tensor.defined()) {
        const auto first =
            homes.begin() + first_users.emplace(tensor.unsafeGetTensorImpl(), layer).first->second;
        std::fill(first + 1, homes.end(), *first);
      }
    }
  }
  return homes;
}

void spread_layers(torch::nn::Module& stack, std::int64_t layers,
                   const std::vector<at::Device>& devices, std::int64_t chunks) {
  ops::check_positive("chunks", chunks);
  TORCH_CHECK_VALUE(!devices.empty(), "devices must name at least one device, got none");
  // This fails on a bad device before anything moves.
  for (const at::Device device : devices) {
    at::empty({0}, device);
  }
  // A QRNN has each layer's tensors in a submodule, and an LSTM has the layer's number in their
  // names.
  std::vector<std::vector<at::Tensor>> tensors(layers);
  for (const auto& entries : {stack.named_parameters(), stack.named_buffers()}) {
    for (const auto& [name, tensor] : entries.pairs()) {
      for (std::int64_t layer = 0; layer < layers && tensor.defined(); ++layer) {
        const std::string folder = c10::str("layers.", layer, ".");
        const std::string suffix = c10::str("_l", layer);
        const bool is_numbered = name.ends_with(suffix) || name.ends_with(suffix + "_reverse");
        if (name.starts_with(folder) || name.starts_with("reverse_" + folder) ||
            (is_numbered && name.find('.') == std::string::npos)) {
          tensors[layer].push_back(tensor);
        }
      }
    }
  }
  const std::vector<std::int64_t> homes = assign_layers(tensors, std::ssize(devices));
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    for (const at::Tensor& tensor : tensors[layer]) {
      tensor.set_data(tensor.to(devices[homes[layer]]));
    }
  }
}

void run_in_chunks(std::int64_t chunks, const std::function<void()>& call) {
  ops::Pipelining pipelining(chunks);
  const ops::CurrentWrapper scope(&pipelining);
  call();
}

}  // namespace torchqrnn::parallel::detail
