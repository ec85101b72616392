#include <torchqrnn/nn/qrnn_layer.h>

#include "nn/arguments.h"
#include "nn/printing.h"

namespace torchqrnn {
namespace {

/// A `Linear` fills its parameters whenever it is built or cloned, which is free without outputs.
torch::nn::LinearOptions without_outputs(torch::nn::LinearOptions options) {
  return options.out_features(0);
}

torch::nn::Linear unfilled_linear(const torch::nn::LinearOptions& options) {
  torch::nn::Linear linear(without_outputs(options));
  linear->options = options;
  linear->weight.set_data(torch::empty({options.out_features(), options.in_features()}));
  if (options.bias()) {
    linear->bias.set_data(torch::empty({options.out_features()}));
  }
  return linear;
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
  const auto sizes =
      torch::nn::LinearOptions(options.window() * options.input_size(),
                               detail::kind_of(options).rows(0, options.hidden_size()))
          .bias(options.bias());
  linear =
      register_module("linear", detail::SkipInitialization::is_active() ? unfilled_linear(sizes)
                                                                        : torch::nn::Linear(sizes));
}

void QRNNLayerImpl::reset_parameters() {
  linear->reset_parameters();
}

void QRNNLayerImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "QRNNLayer")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("save_prev_x", options.save_prev_x(), false)
      .add("zoneout", options.zoneout(), 0)
      .add("window", options.window(), 1)
      .add("output_gate", options.output_gate(), true)
      .add("input_gate", options.input_gate(), false)
      .add("bias", options.bias(), true)
      .add("batch_first", options.batch_first(), false)
      .add("reverse", options.reverse(), false);
}

std::tuple<at::Tensor, at::Tensor> QRNNLayerImpl::forward(const at::Tensor& input,
                                                          const at::Tensor& hidden,
                                                          const at::Tensor& lengths,
                                                          const at::Tensor& resets) {
  return detail::run_with_cells(detail::as_batch(input, lengths, resets, options.batch_first()),
                                {this}, hidden, ops::StateForm::Layer, {});
}

std::tuple<at::Tensor, QRNNState> QRNNLayerImpl::stream(const at::Tensor& input,
                                                        const QRNNState& state,
                                                        const at::Tensor& lengths,
                                                        const at::Tensor& resets) const {
  return detail::run_with_state(detail::as_batch(input, lengths, resets, options.batch_first()),
                                detail::describe(*this), state, {});
}

std::shared_ptr<torch::nn::Module> QRNNLayerImpl::clone(
    const std::optional<at::Device>& device) const {
  QRNNLayerImpl source(*this);
  const torch::nn::Module& own = *named_children()["linear"];
  const bool is_plain = &own == linear.get() && typeid(own) == typeid(torch::nn::LinearImpl);
  if (is_plain) {
    source.replace_module("linear", std::make_shared<torch::nn::LinearImpl>(*linear))->options =
        without_outputs(linear->options);
  }
  auto copy = std::static_pointer_cast<QRNNLayerImpl>(source.Module::clone(device));
  if (is_plain) {
    copy->linear->options = linear->options;
  }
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
