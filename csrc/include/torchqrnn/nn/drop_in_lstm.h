#pragma once

#include <torchqrnn/nn/rnn_base.h>

namespace torchqrnn {

struct DropInLSTMOptions {
  DropInLSTMOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}
  DropInLSTMOptions(const torch::nn::LSTMOptions& lstm) : DropInLSTMOptions(0, 0) {
    detail::copy_options(lstm, *this);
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
  /// The chance that a unit keeps its state for a step in training.
  TORCH_ARG(double, zoneout) = 0;
  /// Added to the bias of F or F1 by `reset_parameters`.
  TORCH_ARG(double, forget_bias) = 0;
  /// 1 is the fastest; 2 learns nearly as well as an LSTM.
  TORCH_ARG(std::int64_t, stages) = 1;
  /// With a window above 1, a plain state lacks the inputs that the window reaches back to. False
  /// lets `forward` take such a state, and start each call from a history of zeros. Otherwise only
  /// `forward_with_history` takes a state.
  TORCH_ARG(std::optional<bool>, carry_history);
};

/// Takes and returns what `torch::nn::LSTM` does, and computes a QRNN.
///
/// With one stage, the rows of `weight_ih_l0` are the gates Z, F and O of fo-pooling. With two,
/// they are Z1, F1, Z2 and F2 of two f-poolings, whose cells are c and h, and `weight_hh_l0` adds c
/// at this step and the last to Z2 and F2. F has the LSTM's sign, so its sigmoid is the share kept.
class DropInLSTMImpl : public detail::LSTMBase<DropInLSTMImpl, DropInLSTMOptions> {
 public:
  using LSTMBase::LSTMBase;
};

TORCH_MODULE(DropInLSTM);

}  // namespace torchqrnn
