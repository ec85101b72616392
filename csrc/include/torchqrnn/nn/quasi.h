// Replacements for torch's LSTM and GRU. docs/python.md states their cell.
#pragma once

#include <torchqrnn/nn/rnn_base.h>

namespace torchqrnn {

struct QuasiLSTMOptions {
  QuasiLSTMOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}
  QuasiLSTMOptions(const torch::nn::LSTMOptions& torchs) : QuasiLSTMOptions(0, 0) {
    detail::copy_options(torchs, *this);
  }

  TORCH_ARG(std::int64_t, input_size);
  TORCH_ARG(std::int64_t, hidden_size);
  TORCH_ARG(std::int64_t, num_layers) = 1;
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, batch_first) = false;
  TORCH_ARG(double, dropout) = 0;
  TORCH_ARG(bool, bidirectional) = false;
  TORCH_ARG(std::int64_t, proj_size) = 0;
  /// How many steps each layer's linear map sees.
  TORCH_ARG(std::int64_t, window) = 1;
  /// The chance that a pair of units keeps its state for a step in training.
  TORCH_ARG(double, zoneout) = 0;
  /// With a window above 1, a plain state lacks the inputs that the window reaches back to. False
  /// lets `forward` take such a state, and start each call from a history of zeros. Otherwise only
  /// `forward_with_history` takes a state.
  TORCH_ARG(std::optional<bool>, carry_history);
};

/// Takes and returns what `torch::nn::LSTM` does.
class QuasiLSTMImpl : public detail::LSTMBase<QuasiLSTMImpl, QuasiLSTMOptions> {
 public:
  using LSTMBase::LSTMBase;
};

TORCH_MODULE(QuasiLSTM);

struct QuasiGRUOptions {
  QuasiGRUOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}
  QuasiGRUOptions(const torch::nn::GRUOptions& torchs) : QuasiGRUOptions(0, 0) {
    detail::copy_options(torchs, *this);
  }

  TORCH_ARG(std::int64_t, input_size);
  TORCH_ARG(std::int64_t, hidden_size);
  TORCH_ARG(std::int64_t, num_layers) = 1;
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, batch_first) = false;
  TORCH_ARG(double, dropout) = 0;
  TORCH_ARG(bool, bidirectional) = false;
  /// How many steps each layer's linear map sees.
  TORCH_ARG(std::int64_t, window) = 1;
  /// The chance that a pair of units keeps its state for a step in training.
  TORCH_ARG(double, zoneout) = 0;
  /// With a window above 1, a plain state lacks the inputs that the window reaches back to. False
  /// lets `forward` take such a state, and start each call from a history of zeros. Otherwise only
  /// `forward_with_history` takes a state.
  TORCH_ARG(std::optional<bool>, carry_history);
};

/// Takes and returns what `torch::nn::GRU` does.
class QuasiGRUImpl : public detail::RNNBase<QuasiGRUImpl, QuasiGRUOptions> {
 public:
  using StateWithHistory = std::tuple<at::Tensor, at::Tensor>;
  using RNNBase::RNNBase;

  /// `lengths` and `resets` mean what `QRNN`'s do.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& hx = {},
                                             const at::Tensor& lengths = {},
                                             const at::Tensor& resets = {});

  std::tuple<PackedSequence, at::Tensor> forward_with_packed_input(const PackedSequence& input,
                                                                   const at::Tensor& hx = {});

  /// Also carries the inputs that a window above 1 needs. An undefined history stands for zeros.
  std::tuple<at::Tensor, StateWithHistory> forward_with_history(
      const at::Tensor& input, const std::optional<StateWithHistory>& hx = {},
      const at::Tensor& lengths = {}, const at::Tensor& resets = {});

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(QuasiGRU);

}  // namespace torchqrnn
