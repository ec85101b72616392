// Checkpoints that Python and C++ both read and write. They work for any torch::nn module.
#pragma once

#include <torch/arg.h>
#include <torch/nn/module.h>

#include <filesystem>

namespace torchqrnn {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// Which part of a training checkpoint to read.
struct LoadOptions {
  /// The entry that holds the state dict. Dots lead into nested dicts. The others are skipped.
  TORCH_ARG(std::string, key);
  /// Keeps the names that start with this, and strips it.
  TORCH_ARG(std::string, prefix);
  /// False allows missing and extra names, but never a wrong shape.
  TORCH_ARG(bool, strict) = true;
};

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// The module's parameters and buffers, under the names that Python gives them.
StateDict state_dict(const torch::nn::Module& module);

/// Reads a flat dict of tensors written by `torch.save`, onto the CPU. Nothing that the file names
/// is run. A truncated, corrupt or foreign file is an error.
StateDict load_tensors(const std::filesystem::path& path);

/// The same for a part of the file. Unless `strict`, entries that are no tensors are left out.
StateDict load_tensors(const std::filesystem::path& path, const LoadOptions& options);

/// Writes what `torch.load(weights_only=True)` reads. A file is replaced whole or not at all, and
/// keeps its mode and the links to it. One with several hard links is written in place.
void save_tensors(const StateDict& tensors, const std::filesystem::path& path);

/// Missing, extra or misshapen keys are an error that leaves the module as it was.
void load_state_dict(torch::nn::Module& module, const StateDict& tensors);
void load_state_dict(torch::nn::Module& module, const std::filesystem::path& path);
IncompatibleKeys load_state_dict(torch::nn::Module& module, const std::filesystem::path& path,
                                 const LoadOptions& options);

void save_state_dict(const torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace torchqrnn
