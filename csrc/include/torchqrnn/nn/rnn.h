// The modules that stand in for torch's LSTM and GRU. docs/python.md states their cells.
#pragma once

#include <torch/nn/options/rnn.h>
#include <torchqrnn/parallel/nested.h>

#include <mutex>

namespace torchqrnn {

namespace detail {

/// Copies the options that torch's own module has.
template <typename From, typename To>
To& copy_options(const From& from, To& to) {
  if constexpr (requires { to.proj_size(from.proj_size()); }) {
    to.proj_size(from.proj_size());
  }
  return to.input_size(from.input_size())
      .hidden_size(from.hidden_size())
      .num_layers(from.num_layers())
      .bias(from.bias())
      .batch_first(from.batch_first())
      .dropout(from.dropout())
      .bidirectional(from.bidirectional());
}

template <typename Derived, typename Options>
class RNNBase : public Module<Derived> {
 public:
  RNNBase(std::int64_t input_size, std::int64_t hidden_size)
      : RNNBase(Options(input_size, hidden_size)) {}
  explicit RNNBase(const Options& options);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;
  void save(torch::serialize::OutputArchive& archive) const override;

  /// Does nothing: only cuDNN needs this.
  void flatten_parameters() {}
  std::vector<at::Tensor> all_weights() const { return this->parameters_.values(); }

  Options options;
  torch::nn::detail::RNNOptionsBase options_base;

 protected:
  /// A batch: either the first three, or the last.
  struct Sequences {
    at::Tensor input{}, lengths{}, resets{};
    const PackedSequence* packed = nullptr;
  };

  /// The parts of a state: h, c and the history. A GRU has no h, and its state stands in c's place.
  using Parts = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

  /// Returns the output, and then the parts of the state that there are.
  std::vector<at::Tensor> run(const Sequences& sequences, const Parts& state,
                              bool carry_history) const;

 private:
  /// Shared with clones, so that replicas do not repeat the warning.
  std::shared_ptr<std::once_flag> warned_of_ignored_h_ = std::make_shared<std::once_flag>();
};

template <typename Derived, typename Options>
class LSTMBase : public RNNBase<Derived, Options> {
 public:
  using State = std::tuple<at::Tensor, at::Tensor>;
  using StateWithHistory = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
  using RNNBase<Derived, Options>::RNNBase;

  /// `lengths` and `resets` mean what `QRNN`'s do.
  std::tuple<at::Tensor, State> forward(const at::Tensor& input,
                                        const std::optional<State>& hx = {},
                                        const at::Tensor& lengths = {},
                                        const at::Tensor& resets = {}) {
    const auto [h, c] = hx.value_or(State());
    const auto results = this->run({input, lengths, resets}, {h, c, {}}, false);
    return {results[0], {results[1], results[2]}};
  }

  std::tuple<PackedSequence, State> forward_with_packed_input(const PackedSequence& input,
                                                              const std::optional<State>& hx = {}) {
    const auto [h, c] = hx.value_or(State());
    const auto results = this->run({.packed = &input}, {h, c, {}}, false);
    return {parallel::detail::with_data(input, results[0]), {results[1], results[2]}};
  }

  /// Also carries the inputs that a window above 1 needs. An undefined history stands for zeros.
  std::tuple<at::Tensor, StateWithHistory> forward_with_history(
      const at::Tensor& input, const std::optional<StateWithHistory>& hx = {},
      const at::Tensor& lengths = {}, const at::Tensor& resets = {}) {
    const auto results = this->run({input, lengths, resets}, hx.value_or(StateWithHistory()), true);
    return {results[0], {results[1], results[2], results[3]}};
  }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(std::optional<State>())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})
};

}  // namespace detail

/// The options that all three modules have. They are torch's, and these:
///
/// - `window` is how many steps of the input the gates see.
/// - `zoneout` is the chance that a unit, or a pair of units, keeps its state for a training step.
/// - `carry_history` matters with a window above 1, where a plain state lacks the inputs that the
///   window reaches back to. False lets `forward` take such a state, and start each call from a
///   history of zeros. Otherwise only `forward_with_history` takes a state.
///
/// This is no base class, because a setter must return the whole options for calls to chain.
#define TORCHQRNN_RNN_OPTIONS(Name, TorchOptions)             \
  Name(std::int64_t input_size, std::int64_t hidden_size)     \
      : input_size_(input_size), hidden_size_(hidden_size) {} \
  Name(const TorchOptions& torchs) : Name(0, 0) {             \
    detail::copy_options(torchs, *this);                      \
  }                                                           \
  TORCH_ARG(std::int64_t, input_size);                        \
  TORCH_ARG(std::int64_t, hidden_size);                       \
  TORCH_ARG(std::int64_t, num_layers) = 1;                    \
  TORCH_ARG(bool, bias) = true;                               \
  TORCH_ARG(bool, batch_first) = false;                       \
  TORCH_ARG(double, dropout) = 0;                             \
  TORCH_ARG(bool, bidirectional) = false;                     \
  TORCH_ARG(std::int64_t, window) = 1;                        \
  TORCH_ARG(double, zoneout) = 0;                             \
  TORCH_ARG(std::optional<bool>, carry_history)

struct QuasiLSTMOptions {
  TORCHQRNN_RNN_OPTIONS(QuasiLSTMOptions, torch::nn::LSTMOptions);
  TORCH_ARG(std::int64_t, proj_size) = 0;
};

/// Takes and returns what `torch::nn::LSTM` does.
class QuasiLSTMImpl : public detail::LSTMBase<QuasiLSTMImpl, QuasiLSTMOptions> {
 public:
  using LSTMBase::LSTMBase;
};

TORCH_MODULE(QuasiLSTM);

struct QuasiGRUOptions {
  TORCHQRNN_RNN_OPTIONS(QuasiGRUOptions, torch::nn::GRUOptions);
};

/// Takes and returns what `torch::nn::GRU` does.
class QuasiGRUImpl : public detail::RNNBase<QuasiGRUImpl, QuasiGRUOptions> {
 public:
  using StateWithHistory = std::tuple<at::Tensor, at::Tensor>;
  using RNNBase::RNNBase;

  /// `lengths` and `resets` mean what `QRNN`'s do.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& hx = {},
                                             const at::Tensor& lengths = {},
                                             const at::Tensor& resets = {}) {
    const auto results = run({input, lengths, resets}, {at::Tensor(), hx, {}}, false);
    return {results[0], results[1]};
  }

  std::tuple<PackedSequence, at::Tensor> forward_with_packed_input(const PackedSequence& input,
                                                                   const at::Tensor& hx = {}) {
    const auto results = run({.packed = &input}, {at::Tensor(), hx, {}}, false);
    return {parallel::detail::with_data(input, results[0]), results[1]};
  }

  /// Also carries the inputs that a window above 1 needs. An undefined history stands for zeros.
  std::tuple<at::Tensor, StateWithHistory> forward_with_history(
      const at::Tensor& input, const std::optional<StateWithHistory>& hx = {},
      const at::Tensor& lengths = {}, const at::Tensor& resets = {}) {
    const auto [h, history] = hx.value_or(StateWithHistory());
    const auto results = run({input, lengths, resets}, {at::Tensor(), h, history}, true);
    return {results[0], {results[1], results[2]}};
  }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(QuasiGRU);

struct DropInLSTMOptions {
  TORCHQRNN_RNN_OPTIONS(DropInLSTMOptions, torch::nn::LSTMOptions);
  TORCH_ARG(std::int64_t, proj_size) = 0;
  /// `reset_parameters` adds this to the bias of F.
  TORCH_ARG(double, forget_bias) = 0;
  /// 2 is only for opening stored weights. New models are better served by QuasiLSTM.
  TORCH_ARG(std::int64_t, stages) = 1;
};

/// The paper's layer behind the interface of `torch::nn::LSTM`.
///
/// The rows of `weight_ih_l0` are the gates Z, F and O of fo-pooling. F has the LSTM's sign, so its
/// sigmoid is the share of the cell that is kept.
class DropInLSTMImpl : public detail::LSTMBase<DropInLSTMImpl, DropInLSTMOptions> {
 public:
  using LSTMBase::LSTMBase;
};

TORCH_MODULE(DropInLSTM);

}  // namespace torchqrnn
