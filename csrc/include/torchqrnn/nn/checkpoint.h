// Checkpoints that Python and C++ both read and write. They work for any torch::nn module.
#pragma once

#include <torch/nn/module.h>
#include <torch/ordered_dict.h>

#include <filesystem>
#include <string>

namespace torchqrnn {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// The module's parameters and buffers, under the names that Python gives them.
StateDict state_dict(const torch::nn::Module& module);

/// Reads a flat dict of tensors written by `torch.save`, onto the CPU. Nothing that the file names
/// is run. A truncated, corrupt or foreign file is an error.
StateDict load_tensors(const std::filesystem::path& path);

/// Writes what `torch.load(weights_only=True)` reads. The file is replaced whole or not at all.
void save_tensors(const StateDict& tensors, const std::filesystem::path& path);

/// Missing, extra or misshapen keys are an error that leaves the module as it was.
void load_state_dict(torch::nn::Module& module, const StateDict& tensors);
void load_state_dict(torch::nn::Module& module, const std::filesystem::path& path);

void save_state_dict(const torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace torchqrnn
