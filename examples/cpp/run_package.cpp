// Runs an AOTInductor package with no Python. Linking torchqrnn registers the operators it calls.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torchqrnn/nn/checkpoint.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 5) {
    std::cerr << "usage: run_package MODEL.pt2 DEVICE INPUTS.pt OUTPUTS.pt\n"
                 "INPUTS.pt is a dict of tensors from torch.save, in the order of the arguments.\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::vector<at::Tensor> inputs;
  for (const auto& entry : torchqrnn::load_tensors(argv[3])) {
    inputs.push_back(entry->to(at::Device(argv[2])).contiguous());
  }
  torchqrnn::StateDict outputs;
  for (const at::Tensor& output : model.run(inputs)) {
    outputs.insert(std::to_string(outputs.size()), output);
  }
  torchqrnn::save_tensors(outputs, argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
