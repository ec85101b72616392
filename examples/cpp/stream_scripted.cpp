// Streams a TorchScript model step by step, with no Python. Linking torchqrnn registers the
// operators that it calls.
#include <torch/csrc/jit/serialization/import.h>
#include <torchqrnn/nn/checkpoint.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 5) {
    std::cerr << "usage: stream_scripted MODEL.pt DEVICE INPUT.pt OUTPUT.pt\n"
                 "The model maps (x, state) to (y, state), and takes None for the first state.\n"
                 "INPUT.pt is torch.save({'x': x}), with time first.\n";
    return 2;
  }
  const at::Device device(argv[2]);
  torch::jit::Module model = torch::jit::load(argv[1], device);
  const at::NoGradGuard no_grad;
  c10::IValue state;
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& step : torchqrnn::load_tensors(argv[3])["x"].to(device).split(1)) {
    const auto results = model.forward({step, state}).toTuple();
    outputs.push_back(results->elements().at(0).toTensor());
    state = results->elements().at(1);
  }
  torchqrnn::save_tensors({{"y", at::cat(outputs)}}, argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
