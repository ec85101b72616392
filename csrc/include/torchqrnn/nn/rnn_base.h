// What the modules that stand in for torch's LSTM and GRU share.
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

namespace detail {

/// Those that torch's own module has.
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
  /// Returns the output and the parts of the state. A GRU's has no `h`, and is its `c`.
  std::vector<at::Tensor> run(const ops::Batch& batch, const at::Tensor& h, const at::Tensor& c,
                              const at::Tensor& history, bool carry_history) const;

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
                                        const at::Tensor& resets = {});

  std::tuple<PackedSequence, State> forward_with_packed_input(const PackedSequence& input,
                                                              const std::optional<State>& hx = {});

  /// Also carries the inputs that a window above 1 needs. An undefined history stands for zeros.
  std::tuple<at::Tensor, StateWithHistory> forward_with_history(
      const at::Tensor& input, const std::optional<StateWithHistory>& hx = {},
      const at::Tensor& lengths = {}, const at::Tensor& resets = {});

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(std::optional<State>())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})
};

}  // namespace detail
}  // namespace torchqrnn
