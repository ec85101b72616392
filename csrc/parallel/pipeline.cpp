#include "ops/layers/pipeline.h"

#include <torchqrnn/parallel/pipeline.h>

#include "ops/sequence/bounds.h"

namespace torchqrnn::parallel::detail {
namespace {

at::Device device_of_layer(std::int64_t layer, std::int64_t layers,
                           const std::vector<at::Device>& devices) {
  const std::vector<std::int64_t> bounds = ops::even_bounds(layers, std::ssize(devices));
  return devices[std::ranges::upper_bound(bounds, layer) - bounds.begin() - 1];
}

}  // namespace

void check_pipeline(const std::vector<at::Device>& devices, std::int64_t chunks) {
  ops::check_positive("chunks", chunks);
  TORCH_CHECK_VALUE(!devices.empty(), "devices must name at least one device, got none");
  // Fails on a bad device before anything moves.
  for (const at::Device device : devices) {
    at::empty({0}, device);
  }
}

void spread_layers(QRNNImpl& qrnn, const std::vector<at::Device>& devices) {
  const auto layers = static_cast<std::int64_t>(qrnn.layers->size());
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    qrnn.layers[layer]->to(device_of_layer(layer, layers, devices));
    if (qrnn.options.bidirectional()) {
      qrnn.reverse_layers[layer]->to(device_of_layer(layer, layers, devices));
    }
  }
}

void spread_parameters(torch::nn::Module& rnn, std::int64_t layers,
                       const std::vector<at::Device>& devices) {
  for (const auto& parameter : rnn.named_parameters(/*recurse=*/false)) {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const std::string suffix = c10::str("_l", layer);
      if (parameter.key().ends_with(suffix) || parameter.key().ends_with(suffix + "_reverse")) {
        parameter->set_data(parameter->to(device_of_layer(layer, layers, devices)));
      }
    }
  }
}

void run_in_chunks(std::int64_t chunks, const std::function<void()>& call) {
  ops::Pipelining pipelining(chunks);  // NOLINT(misc-const-correctness)
  call();
}

}  // namespace torchqrnn::parallel::detail
