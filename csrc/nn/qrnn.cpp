#include <torchqrnn/nn/qrnn.h>

#include "nn/arguments.h"
#include "nn/printing.h"

namespace torchqrnn {
namespace {

std::vector<QRNNLayerOptions> options_per_layer(const QRNNOptions& options) {
  std::vector<QRNNLayerOptions> result;
  std::int64_t features = options.input_size();
  for (const std::int64_t window : options.window().per_layer(options.num_layers())) {
    result.push_back(QRNNLayerOptions(features, options.hidden_size())
                         .window(window)
                         .save_prev_x(options.save_prev_x())
                         .zoneout(options.zoneout())
                         .output_gate(options.output_gate())
                         .input_gate(options.input_gate())
                         .bias(options.bias())
                         .batch_first(options.batch_first())
                         .reverse(options.reverse()));
    features = options.hidden_size() * (options.bidirectional() ? 2 : 1) +
               (options.dense() ? features : 0);
  }
  return result;
}

void warn_of_idle_options(const QRNNOptions& options, std::int64_t given_layers) {
  std::string idle;
  for (const auto& [name, chosen] :
       {std::pair("window", options.window() != Windows(1)),
        {"save_prev_x", options.save_prev_x()},
        {"zoneout", options.zoneout() != 0},
        {"output_gate", !options.output_gate()},
        {"input_gate", options.input_gate()},
        {"reverse", options.reverse()},
        {"bias", !options.bias()},
        {"num_layers", options.num_layers() != 1 && options.num_layers() != given_layers}}) {
    idle += chosen ? c10::str(idle.empty() ? "" : ", ", name) : "";
  }
  if (!idle.empty()) {
    TORCH_WARN("QRNN ignores ", idle, " when it is given layers, which keep their own options");
  }
}

ops::LoopOptions loop_options(const QRNNImpl& qrnn) {
  return {.bidirectional = qrnn.options.bidirectional(),
          .dense = qrnn.options.dense(),
          .dropout = qrnn.options.dropout(),
          .training = qrnn.is_training()};
}

}  // namespace

QRNNImpl::QRNNImpl(QRNNOptions options_) : options(std::move(options_)) {
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", options.hidden_size());
  ops::check_positive("num_layers", options.num_layers());
  ops::check_probability("dropout", options.dropout());
  // A clone copies the options, and must not share these.
  const std::vector<QRNNLayer> custom = std::exchange(options.layers(), {});
  TORCH_CHECK_VALUE(!options.bidirectional() || (custom.empty() && !options.reverse()),
                    "bidirectional makes its own layers: leave out layers and reverse");
  if (custom.empty()) {
    layer_options_ = options_per_layer(options);
    QRNNImpl::reset();
    return;
  }
  warn_of_idle_options(options, std::ssize(custom));
  options.num_layers(std::ssize(custom));
  layers = register_module("layers", torch::nn::ModuleList());
  for (const QRNNLayer& layer : custom) {
    TORCH_CHECK_VALUE(layer->options.hidden_size() == custom[0]->options.hidden_size(),
                      "layers must share one hidden_size, as c_n stacks them, got ",
                      custom[0]->options.hidden_size(), " and ", layer->options.hidden_size());
    layer_options_.push_back(layer->options);
    layers->push_back(layer);
  }
}

void QRNNImpl::reset() {
  layers = register_module("layers", torch::nn::ModuleList());
  for (const QRNNLayerOptions& layer : layer_options_) {
    layers->push_back(QRNNLayer(layer));
  }
  if (options.bidirectional()) {
    reverse_layers = register_module("reverse_layers", torch::nn::ModuleList());
    for (QRNNLayerOptions layer : layer_options_) {
      // The previous call's inputs do not come before a reversed layer's first step.
      reverse_layers->push_back(QRNNLayer(layer.reverse(true).save_prev_x(false)));
    }
  }
}

void QRNNImpl::reset_parameters() {
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* layer = module->as<QRNNLayer>()) {
      layer->reset_parameters();
    }
  }
}

void QRNNImpl::reset_state() {
  for (QRNNLayerImpl* layer : all_layers()) {
    layer->reset_state();
  }
}

void QRNNImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "QRNN")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("num_layers", options.num_layers(), 1)
      .add("batch_first", options.batch_first(), false)
      .add("dropout", options.dropout(), 0)
      .add("bidirectional", options.bidirectional(), false)
      .add("dense", options.dense(), false);
}

std::vector<QRNNLayerImpl*> QRNNImpl::all_layers() {
  std::vector<QRNNLayerImpl*> result;
  for (std::size_t depth = 0; depth < layers->size(); ++depth) {
    result.push_back(&layers->at<QRNNLayerImpl>(depth));
    if (options.bidirectional()) {
      result.push_back(&reverse_layers->at<QRNNLayerImpl>(depth));
    }
  }
  return result;
}

std::tuple<at::Tensor, at::Tensor> QRNNImpl::forward(const at::Tensor& input,
                                                     const at::Tensor& hidden,
                                                     const at::Tensor& lengths,
                                                     const at::Tensor& resets) {
  return detail::run_with_cells(detail::as_batch(input, lengths, resets, options.batch_first()),
                                all_layers(), hidden, ops::StateForm::Cells, loop_options(*this));
}

std::tuple<PackedSequence, at::Tensor> QRNNImpl::forward_with_packed_input(
    const PackedSequence& input, const at::Tensor& hidden) {
  const auto [output, cells] = detail::run_with_cells(detail::as_batch(input), all_layers(), hidden,
                                                      ops::StateForm::Cells, loop_options(*this));
  return {detail::with_data(input, output), cells};
}

std::tuple<at::Tensor, QRNNState> QRNNImpl::stream(const at::Tensor& input, const QRNNState& state,
                                                   const at::Tensor& lengths,
                                                   const at::Tensor& resets) {
  TORCH_CHECK_VALUE(!options.bidirectional(),
                    "A bidirectional stack takes no QRNNState: it needs whole sequences");
  return detail::run_with_state(detail::as_batch(input, lengths, resets, options.batch_first()),
                                detail::describe(all_layers()), state, loop_options(*this));
}

}  // namespace torchqrnn
