// Loads the weights that train.py saved, and predicts a sine wave as it arrives.
#include <torchqrnn/torchqrnn.h>

#include <cmath>
#include <iostream>

int main(int argc, char** argv) try {
  torch::nn::Module model;
  const auto qrnn =
      model.register_module("qrnn", torchqrnn::QRNN(torchqrnn::QRNNOptions(1, 16).window(2)));
  const auto head = model.register_module("head", torch::nn::Linear(16, 1));
  torchqrnn::load_state_dict(model, argc > 1 ? argv[1] : "weights.pt");
  model.eval();

  const torch::NoGradGuard no_grad;
  torchqrnn::QRNNState state;
  at::Tensor features;
  constexpr int kSteps = 30;
  for (int step = 0; step < kSteps; ++step) {
    std::tie(features, state) = qrnn->stream(torch::full({1, 1, 1}, std::sin(0.3 * step)), state);
  }
  std::cout << "predicted " << head->forward(features).item<float>() << " true "
            << std::sin(0.3 * kSteps) << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
