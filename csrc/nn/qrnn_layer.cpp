#include <torchqrnn/nn/qrnn_layer.h>

#include "nn/arguments.h"
#include "ops/layers/layer.h"
#include "ops/sequence/history.h"

namespace torchqrnn {
namespace {

std::int64_t count_gates(const QRNNLayerOptions& options) {
  return 2 + static_cast<int>(options.output_gate()) + static_cast<int>(options.input_gate());
}

ops::LayerOptions operator_options(const QRNNLayerOptions& options, bool training) {
  return {options.window(), count_gates(options), options.zoneout(),
          training,         options.reverse(),    options.batch_first()};
}

}  // namespace

QRNNLayerImpl::QRNNLayerImpl(const QRNNLayerOptions& options) : options(options) {
  QRNNLayerImpl::reset();
}

void QRNNLayerImpl::reset() {
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", options.hidden_size());
  ops::check_positive("window", options.window());
  ops::check_probability("zoneout", options.zoneout());
  TORCH_CHECK_VALUE(options.output_gate() || !options.input_gate(),
                    "input_gate (ifo-pooling) needs output_gate to be true, got false");
  linear = register_module(
      "linear",
      torch::nn::Linear(torch::nn::LinearOptions(options.window() * options.input_size(),
                                                 count_gates(options) * options.hidden_size())
                            .bias(options.bias())));
}

void QRNNLayerImpl::reset_parameters() {
  linear->reset_parameters();
}

void QRNNLayerImpl::pretty_print(std::ostream& stream) const {
  stream << "torchqrnn::QRNNLayer(input_size=" << options.input_size()
         << ", hidden_size=" << options.hidden_size() << ", window=" << options.window()
         << ", gates=" << count_gates(options) << ", zoneout=" << options.zoneout() << ")";
}

std::tuple<at::Tensor, at::Tensor> QRNNLayerImpl::forward(const at::Tensor& input,
                                                          const at::Tensor& hidden,
                                                          const at::Tensor& lengths) {
  check_input(input);
  check_saved_history(input.size(ops::batch_dim(options.batch_first())));
  return run(input, hidden, detail::checked_lengths(lengths, input, options.batch_first()));
}

std::tuple<at::Tensor, QRNNState> QRNNLayerImpl::stream(const at::Tensor& input,
                                                        const QRNNState& state,
                                                        const at::Tensor& lengths) const {
  return run(input, state, detail::checked_lengths(lengths, input, options.batch_first()));
}

std::tuple<at::Tensor, at::Tensor> QRNNLayerImpl::run(const at::Tensor& input,
                                                      const at::Tensor& hidden,
                                                      const at::Tensor& lengths) {
  const at::Tensor history = prev_x.defined() && options.window() > 1
                                 ? prev_x.to(input.device(), input.scalar_type())
                                 : at::Tensor();
  const ops::Pooled pooled =
      ops::layer(input, linear->weight, ops::if_defined(linear->bias), hidden, history, lengths,
                 operator_options(options, is_training()));
  if (saves_history()) {
    prev_x = ops::next_history(input, history, lengths, options.window(), options.reverse(),
                               options.batch_first())
                 .detach();
  }
  return {pooled.output, pooled.last_cell.to(pooled.output.scalar_type())};
}

std::tuple<at::Tensor, QRNNState> QRNNLayerImpl::run(const at::Tensor& input,
                                                     const QRNNState& state,
                                                     const at::Tensor& lengths) const {
  auto [output, cell, history] =
      ops::stream_layer(input, linear->weight, ops::if_defined(linear->bias), state.cell,
                        state.history, lengths, operator_options(options, is_training()));
  return {std::move(output), QRNNState{std::move(cell), std::move(history)}};
}

void QRNNLayerImpl::check_input(const at::Tensor& input) const {
  ops::check_sequence("input", input, options.input_size());
}

void QRNNLayerImpl::check_saved_history(std::int64_t batch) const {
  const std::array<std::int64_t, 3> expected{options.window() - 1, batch, options.input_size()};
  TORCH_CHECK(options.window() == 1 || !prev_x.defined() || prev_x.sizes() == expected,
              "The saved history prev_x must have shape ", at::IntArrayRef(expected),
              " for this input, got ", prev_x.sizes(),
              ". Call reset_state() before changing the batch size.");
}

std::shared_ptr<torch::nn::Module> QRNNLayerImpl::clone(
    const std::optional<at::Device>& device) const {
  auto copy = std::static_pointer_cast<QRNNLayerImpl>(Module::clone(device));
  if (prev_x.defined()) {
    copy->prev_x = prev_x.clone();
    copy->match_history_to_weight();
  }
  return copy;
}

void QRNNLayerImpl::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  Module::to(device, dtype, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::to(at::ScalarType dtype, bool non_blocking) {
  Module::to(dtype, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::to(at::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::match_history_to_weight() {
  if (prev_x.defined()) {
    prev_x = prev_x.to(linear->weight.device(), linear->weight.scalar_type());
  }
}

}  // namespace torchqrnn
