#include "ops/layers/pipeline.h"

#include <torchqrnn/parallel/pipeline.h>

#include "parallel/stages.h"

namespace torchqrnn::parallel::detail {

void check_pipeline(const std::vector<at::Device>& devices, std::int64_t chunks) {
  ops::check_positive("chunks", chunks);
  TORCH_CHECK_VALUE(!devices.empty(), "devices must name at least one device, got none");
  // Fails on a bad device before anything moves.
  for (const at::Device device : devices) {
    at::empty({0}, device);
  }
}

void spread_layers(QRNNImpl& qrnn, const std::vector<at::Device>& devices) {
  std::vector<std::vector<at::Tensor>> parameters;
  for (std::size_t layer = 0; layer < qrnn.layers->size(); ++layer) {
    parameters.push_back(qrnn.layers[layer]->parameters());
    if (qrnn.options.bidirectional()) {
      std::ranges::copy(qrnn.reverse_layers[layer]->parameters(),
                        std::back_inserter(parameters.back()));
    }
  }
  const std::vector<std::int64_t> stages = stages_of(parameters, std::ssize(devices));
  for (std::size_t layer = 0; layer < stages.size(); ++layer) {
    qrnn.layers[layer]->to(devices[stages[layer]]);
    if (qrnn.options.bidirectional()) {
      qrnn.reverse_layers[layer]->to(devices[stages[layer]]);
    }
  }
}

void spread_parameters(torch::nn::Module& rnn, std::int64_t layers,
                       const std::vector<at::Device>& devices) {
  std::vector<std::vector<at::Tensor>> parameters(layers);
  for (const auto& parameter : rnn.named_parameters(/*recurse=*/false)) {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const std::string suffix = c10::str("_l", layer);
      if (parameter.key().ends_with(suffix) || parameter.key().ends_with(suffix + "_reverse")) {
        parameters[layer].push_back(*parameter);
      }
    }
  }
  const std::vector<std::int64_t> stages = stages_of(parameters, std::ssize(devices));
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    for (const at::Tensor& parameter : parameters[layer]) {
      parameter.set_data(parameter.to(devices[stages[layer]]));
    }
  }
}

void run_in_chunks(std::int64_t chunks, const std::function<void()>& call) {
  ops::Pipelining pipelining(chunks);  // NOLINT(misc-const-correctness)
  call();
}

}  // namespace torchqrnn::parallel::detail
