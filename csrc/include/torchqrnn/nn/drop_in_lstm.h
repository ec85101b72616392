#pragma once

#include <torch/nn/options/rnn.h>
#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/module.h>

#include <memory>
#include <mutex>
#include <tuple>

namespace torchqrnn {
namespace ops {
struct Batch;
}

using torch::nn::utils::rnn::PackedSequence;

struct DropInLSTMOptions {
  DropInLSTMOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}
  DropInLSTMOptions(const torch::nn::LSTMOptions& lstm);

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
};

/// Takes and returns what `torch::nn::LSTM` does, and computes a QRNN.
///
/// With one stage, the rows of `weight_ih_l0` are the gates Z, F and O of fo-pooling. With two,
/// they are Z1, F1, Z2 and F2 of two f-poolings, whose cells are c and h, and `weight_hh_l0` adds c
/// at this step and the last to Z2 and F2. F has the LSTM's sign, so its sigmoid is the share kept.
class DropInLSTMImpl : public detail::Module<DropInLSTMImpl> {
 public:
  using State = std::tuple<at::Tensor, at::Tensor>;
  using StateWithHistory = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

  DropInLSTMImpl(std::int64_t input_size, std::int64_t hidden_size)
      : DropInLSTMImpl(DropInLSTMOptions(input_size, hidden_size)) {}
  explicit DropInLSTMImpl(const DropInLSTMOptions& options);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  /// Does nothing: only cuDNN needs this.
  void flatten_parameters() {}
  std::vector<at::Tensor> all_weights() const { return parameters_.values(); }

  /// `lengths` and `resets` mean what `QRNN`'s do.
  std::tuple<at::Tensor, State> forward(const at::Tensor& input,
                                        const std::optional<State>& hx = {},
                                        const at::Tensor& lengths = {},
                                        const at::Tensor& resets = {});

  std::tuple<PackedSequence, State> forward_with_packed_input(const PackedSequence& input,
                                                              const std::optional<State>& hx = {});

  /// Also carries the inputs that a window above 1 needs. An undefined history stands for zeros.
  std::tuple<at::Tensor, StateWithHistory> forward_with_history(
      const at::Tensor& input, const std::optional<StateWithHistory>& hx = {},
      const at::Tensor& lengths = {}, const at::Tensor& resets = {});

  DropInLSTMOptions options;
  torch::nn::detail::RNNOptionsBase options_base;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(std::optional<State>())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})

 private:
  struct Warnings {
    std::once_flag ignored_h;
    std::once_flag lost_history;
  };

  std::vector<at::Tensor> run(const ops::Batch& batch, const State& hx, const at::Tensor& history,
                              bool carry_history) const;

  /// Shared with clones, so that replicas do not repeat them.
  std::shared_ptr<Warnings> warnings_ = std::make_shared<Warnings>();
};

TORCH_MODULE(DropInLSTM);

}  // namespace torchqrnn
