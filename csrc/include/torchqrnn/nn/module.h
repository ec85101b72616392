// What all the modules share.
#pragma once

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/pimpl.h>
#include <torch/nn/utils/rnn.h>

namespace torchqrnn {

using torch::nn::utils::rnn::PackedSequence;

/// All that a QRNN carries from one piece of a sequence to the next. Undefined stands for zeros.
struct QRNNState {
  /// (L, B, H); float32 when the model runs in half precision.
  at::Tensor cell = {};
  /// (L, B, n): each layer's last k − 1 inputs, oldest first, flattened and padded with zeros on
  /// the right to the largest (k − 1)·I of any layer.
  at::Tensor history = {};

  /// Applies `function` to each defined tensor.
  template <typename Function>
  QRNNState map(const Function& function) const {
    return {cell.defined() ? function(cell) : cell,
            history.defined() ? function(history) : history};
  }

  QRNNState detach() const {
    return map([](const at::Tensor& part) { return part.detach(); });
  }
};

/// One window for all layers, or one per layer: `.window(2)` or `.window({3, 1})`.
class Windows {
 public:
  Windows(std::int64_t size) : sizes_{size}, shared_(true) {}
  Windows(std::initializer_list<std::int64_t> sizes) : sizes_(sizes) {}
  Windows(std::vector<std::int64_t> sizes) : sizes_(std::move(sizes)) {}

  std::vector<std::int64_t> per_layer(std::int64_t num_layers) const;

  bool operator==(const Windows& other) const { return sizes_ == other.sizes_; }

 private:
  std::vector<std::int64_t> sizes_;
  bool shared_ = false;
};

namespace detail {

/// LibTorch clones a module by building a new one, whose initialisation is slow, wasted, and uses
/// up random numbers. While this lives, this thread builds our layers unfilled, and afterwards it
/// gives back what other modules drew.
class SkipInitialization {
 public:
  SkipInitialization();
  SkipInitialization(const SkipInitialization&) = delete;
  SkipInitialization& operator=(const SkipInitialization&) = delete;
  ~SkipInitialization();

  static bool is_active();

 private:
  at::Tensor generator_state_;  ///< Only the outermost of nested ones has it.
};

/// The entry by which an archive of a QuasiLSTM or a QuasiGRU differs from a DropInLSTM's of the
/// same shapes. State dicts of format 3 have it too.
inline constexpr const char* kQuasiMarker = "_extra_state";

/// LibTorch would load tensors of any shape, even another model's.
void check_archive(const torch::nn::Module& module, torch::serialize::InputArchive& archive);

template <typename Derived>
class Module : public torch::nn::Cloneable<Derived> {
 public:
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override {
    const SkipInitialization skip;
    return torch::nn::Cloneable<Derived>::clone(device);
  }

  void load(torch::serialize::InputArchive& archive) override {
    check_archive(*this, archive);
    torch::nn::Module::load(archive);
  }
};

}  // namespace detail

}  // namespace torchqrnn
