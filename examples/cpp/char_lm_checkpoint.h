// One file holds the weights, Adam's moments, the alphabet and the epochs done.
#pragma once

#include <torch/optim/adam.h>
#include <torchqrnn/nn/checkpoint.h>

#include <filesystem>
#include <fstream>

inline constexpr std::int64_t kCheckpointFormat = 1;

/// Fails now rather than after training, and removes what a run left when it was killed.
inline void prepare_to_save(const std::filesystem::path& path) {
  std::error_code error;
  // A save goes through a symbolic link, so its temporary file lies beside the target.
  const std::filesystem::path target = std::filesystem::exists(path, error)
                                           ? std::filesystem::canonical(path)
                                           : std::filesystem::absolute(path);
  const std::filesystem::path folder = target.parent_path();
  const std::string stem = target.filename().string() + ".";
  const std::filesystem::path probe = folder / (stem + "0.tmp");
  std::filesystem::create_directories(folder, error);
  TORCH_CHECK(!error && std::ofstream(probe), "cannot write ", path.string(), ": ",
              error ? error.message() : std::generic_category().message(errno));
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().stem().string();
    if (entry.path().extension() == ".tmp" && name.starts_with(stem) &&
        name.find_first_not_of("0123456789", stem.size()) == std::string::npos) {
      std::filesystem::remove(entry);
    }
  }
}

/// All that a resumed run needs, as tensors that can be saved, loaded or broadcast in place.
class TrainingState {
 public:
  TrainingState(const torch::nn::Module& model, torch::optim::Adam& optimizer,
                const at::Tensor& alphabet) {
    tensors.insert("format", torch::tensor(kCheckpointFormat));
    tensors.insert("alphabet", alphabet.clone());
    tensors.insert("epochs", torch::tensor(std::int64_t{0}));
    tensors.insert("updates", torch::tensor(std::int64_t{0}));
    for (const auto& parameter : model.named_parameters()) {
      auto moments = std::make_unique<torch::optim::AdamParamState>();
      moments->exp_avg(torch::zeros_like(*parameter)).exp_avg_sq(torch::zeros_like(*parameter));
      tensors.insert("weights." + parameter.key(), parameter->detach());
      tensors.insert("mean." + parameter.key(), moments->exp_avg());
      tensors.insert("mean_square." + parameter.key(), moments->exp_avg_sq());
      moments_.push_back(moments.get());
      optimizer.state()[parameter->unsafeGetTensorImpl()] = std::move(moments);
    }
  }

  void load(const std::filesystem::path& path) {
    const torchqrnn::StateDict stored = torchqrnn::load_tensors(path);
    const auto same = [&](const char* key) {
      return stored.contains(key) && stored[key].scalar_type() == torch::kLong &&
             stored[key].equal(tensors[key]);
    };
    TORCH_CHECK(same("format"), path.string(), " is no checkpoint of this example");
    bool fits = same("alphabet") && stored.size() == tensors.size();
    for (const auto& entry : tensors) {
      fits = fits && stored.contains(entry.key()) && stored[entry.key()].sizes() == entry->sizes();
    }
    TORCH_CHECK(
        fits, path.string(),
        " was trained with another alphabet, --size or --layers; choose a new --checkpoint");
    for (const auto& entry : tensors) {
      entry->copy_(stored[entry.key()]);
    }
  }

  /// Hands the count of updates to the optimizer, and returns the epochs done.
  std::int64_t resume() {
    for (torch::optim::AdamParamState* moments : moments_) {
      moments->step(tensors["updates"].item<std::int64_t>());
    }
    return tensors["epochs"].item<std::int64_t>();
  }

  void save(const std::filesystem::path& path, std::int64_t epochs) {
    tensors["epochs"].fill_(epochs);
    tensors["updates"].fill_(moments_.front()->step());
    for (const auto& entry : tensors) {
      TORCH_CHECK(entry->isfinite().all().item<bool>(), "training diverged, so ", path.string(),
                  " is left as it was");
    }
    torchqrnn::save_tensors(tensors, path);
  }

  torchqrnn::StateDict tensors;

 private:
  std::vector<torch::optim::AdamParamState*> moments_;
};
