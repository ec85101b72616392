// The modules of the QRNN paper and of pytorch-qrnn: ForgetMult, one layer, and a stack of layers.
#pragma once

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torchqrnn/nn/module.h>

namespace torchqrnn {

struct ForgetMultOptions {
  TORCH_ARG(bool, reverse) = false;
  TORCH_ARG(bool, batch_first) = false;
};

/// `forget_mult` as a module.
class ForgetMultImpl : public detail::Module<ForgetMultImpl> {
 public:
  explicit ForgetMultImpl(const ForgetMultOptions& options = {}) : options(options) {}

  void reset() override {}
  void pretty_print(std::ostream& stream) const override;

  at::Tensor forward(const at::Tensor& f, const at::Tensor& x, const at::Tensor& hidden_init = {});

  ForgetMultOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(ForgetMult);

struct QRNNLayerOptions {
  QRNNLayerOptions(std::int64_t input_size) : QRNNLayerOptions(input_size, input_size) {}
  QRNNLayerOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}

  TORCH_ARG(std::int64_t, input_size);
  TORCH_ARG(std::int64_t, hidden_size);
  /// Keep the last inputs in `prev_x` for the next call's window, until `reset_state()`.
  TORCH_ARG(bool, save_prev_x) = false;
  /// The chance that a unit keeps its state for a step in training.
  TORCH_ARG(double, zoneout) = 0;
  /// How many steps the linear map sees.
  TORCH_ARG(std::int64_t, window) = 1;
  /// fo-pooling rather than f-pooling.
  TORCH_ARG(bool, output_gate) = true;
  /// ifo-pooling.
  TORCH_ARG(bool, input_gate) = false;
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, batch_first) = false;
  /// Run each sequence from its end to its start.
  TORCH_ARG(bool, reverse) = false;
};

/// A window over time, one linear map, and pooling.
class QRNNLayerImpl : public detail::Module<QRNNLayerImpl> {
 public:
  QRNNLayerImpl(std::int64_t input_size, std::int64_t hidden_size)
      : QRNNLayerImpl(QRNNLayerOptions(input_size, hidden_size)) {}
  explicit QRNNLayerImpl(const QRNNLayerOptions& options);

  void reset() override;
  void reset_parameters();
  /// Forgets the saved history, as at the start of a new sequence.
  void reset_state() { prev_x.reset(); }
  void pretty_print(std::ostream& stream) const override;

  /// Returns the output and the last cell, (1, B, H). `hidden` is (B, H) or (1, B, H). `resets` is
  /// a bool per step, true where a new sequence starts.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& hidden = {},
                                             const at::Tensor& lengths = {},
                                             const at::Tensor& resets = {});

  /// Runs one piece of a sequence, and leaves `prev_x` alone.
  std::tuple<at::Tensor, QRNNState> stream(const at::Tensor& input, const QRNNState& state = {},
                                           const at::Tensor& lengths = {},
                                           const at::Tensor& resets = {}) const;

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;

  bool saves_history() const { return options.save_prev_x() && options.window() > 1; }

  QRNNLayerOptions options;
  torch::nn::Linear linear = nullptr;
  /// (window − 1, B, I), oldest step first. No buffer, so it is neither saved nor broadcast.
  at::Tensor prev_x;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})

 private:
  void match_history_to_weight();
};

TORCH_MODULE(QRNNLayer);

struct QRNNOptions {
  QRNNOptions(std::int64_t input_size, std::int64_t hidden_size)
      : input_size_(input_size), hidden_size_(hidden_size) {}

  TORCH_ARG(std::int64_t, input_size);
  TORCH_ARG(std::int64_t, hidden_size);
  TORCH_ARG(std::int64_t, num_layers) = 1;
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, batch_first) = false;
  /// Applied to the output of each layer but the last.
  TORCH_ARG(double, dropout) = 0;
  TORCH_ARG(bool, bidirectional) = false;
  /// Layers to use in place of new ones. The module takes them out of its copy of the options.
  TORCH_ARG(std::vector<QRNNLayer>, layers);
  /// Feed each layer the input and the outputs of all earlier layers.
  TORCH_ARG(bool, dense) = false;
  // The rest go to each layer.
  TORCH_ARG(Windows, window) = 1;
  TORCH_ARG(bool, save_prev_x) = false;
  TORCH_ARG(double, zoneout) = 0;
  TORCH_ARG(bool, output_gate) = true;
  TORCH_ARG(bool, input_gate) = false;
  TORCH_ARG(bool, reverse) = false;
};

/// A stack of `QRNNLayer`.
class QRNNImpl : public detail::Module<QRNNImpl> {
 public:
  QRNNImpl(std::int64_t input_size, std::int64_t hidden_size)
      : QRNNImpl(QRNNOptions(input_size, hidden_size)) {}
  explicit QRNNImpl(QRNNOptions options);

  void reset() override;
  void reset_parameters();
  /// Forgets each layer's saved history, as at the start of a new sequence.
  void reset_state();
  void pretty_print(std::ostream& stream) const override;

  /// Returns the last layer's output and every layer's last cell, (L·D, B, H). `resets` is a bool
  /// per step, true where a new sequence starts.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& hidden = {},
                                             const at::Tensor& lengths = {},
                                             const at::Tensor& resets = {});

  std::tuple<PackedSequence, at::Tensor> forward_with_packed_input(const PackedSequence& input,
                                                                   const at::Tensor& hidden = {});

  /// Runs one piece of a sequence, and returns the state that the next piece needs.
  std::tuple<at::Tensor, QRNNState> stream(const at::Tensor& input, const QRNNState& state = {},
                                           const at::Tensor& lengths = {},
                                           const at::Tensor& resets = {});

  QRNNOptions options;
  torch::nn::ModuleList layers = nullptr;
  torch::nn::ModuleList reverse_layers = nullptr;  ///< Only if bidirectional.

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(at::Tensor())})

 private:
  /// In the order of the rows of the state.
  std::vector<QRNNLayerImpl*> all_layers();

  std::vector<QRNNLayerOptions> layer_options_;
};

TORCH_MODULE(QRNN);

}  // namespace torchqrnn
