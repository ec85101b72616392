#include <torchqrnn/nn/qrnn.h>

#include "nn/arguments.h"
#include "ops/sequence/packing.h"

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
  stream << "torchqrnn::QRNN";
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

std::int64_t QRNNImpl::check_input(const at::Tensor& input) {
  layers->at<QRNNLayerImpl>(0).check_input(input);
  return input.size(ops::batch_dim(options.batch_first()));
}

template <typename State>
at::Tensor QRNNImpl::run_layers(at::Tensor features, std::vector<State>& states,
                                const at::Tensor& lengths) {
  const std::vector<QRNNLayerImpl*> all = all_layers();
  const std::size_t directions = options.bidirectional() ? 2 : 1;
  at::Tensor output;
  for (std::size_t first = 0; first < all.size(); first += directions) {
    if (first > 0) {
      output = at::dropout(output, options.dropout(), is_training());
      features = options.dense() ? at::cat({features, output}, 2) : output;
    }
    std::vector<at::Tensor> outputs;
    for (std::size_t row = first; row < first + directions; ++row) {
      const bool transposed = all[row]->options.batch_first() != options.batch_first();
      std::tie(output, states[row]) =
          all[row]->run(ops::transpose_if(transposed, features), states[row], lengths);
      outputs.push_back(ops::transpose_if(transposed, output));
    }
    output = directions == 1 ? outputs[0] : at::cat(outputs, 2);
  }
  return output;
}

std::tuple<at::Tensor, at::Tensor> QRNNImpl::run(const at::Tensor& input, const at::Tensor& hidden,
                                                 const at::Tensor& lengths) {
  const std::int64_t batch = check_input(input);
  const std::vector<QRNNLayerImpl*> all = all_layers();
  for (const QRNNLayerImpl* layer : all) {
    layer->check_saved_history(batch);
  }
  std::vector<at::Tensor> cells(all.size());
  if (hidden.defined()) {
    ops::check_state("hidden", hidden, {std::ssize(all), batch, all[0]->options.hidden_size()},
                     input);
    cells = hidden.unbind();
  }
  const at::Tensor output = run_layers(input, cells, lengths);
  return {output, cells.size() == 1 ? cells[0] : at::cat(cells)};
}

std::tuple<at::Tensor, at::Tensor> QRNNImpl::forward(const at::Tensor& input,
                                                     const at::Tensor& hidden,
                                                     const at::Tensor& lengths) {
  return run(input, hidden, detail::checked_lengths(lengths, input, options.batch_first()));
}

std::tuple<PackedSequence, at::Tensor> QRNNImpl::forward_with_packed_input(
    const PackedSequence& input, const at::Tensor& hidden) {
  const auto [padded, lengths, rows] =
      ops::unpack(input.data(), input.batch_sizes(), input.sorted_indices(), options.batch_first());
  const auto [output, cells] = run(padded, hidden, lengths);
  return {detail::with_data(input, ops::repack(output, rows)), cells};
}

std::tuple<at::Tensor, QRNNState> QRNNImpl::stream(const at::Tensor& input, const QRNNState& state,
                                                   const at::Tensor& lengths) {
  TORCH_CHECK_VALUE(!options.bidirectional(),
                    "A bidirectional stack takes no QRNNState: it needs whole sequences");
  const std::int64_t batch = check_input(input);
  const std::vector<QRNNLayerImpl*> all = all_layers();
  std::int64_t history_size = 0;
  for (const QRNNLayerImpl* layer : all) {
    history_size = std::max(history_size, layer->history_size());
  }
  detail::check_stack_state(state, std::ssize(all), all[0]->options.hidden_size(), history_size,
                            input, batch);
  std::vector<QRNNState> states;
  states.reserve(all.size());
  for (std::int64_t row = 0; row < std::ssize(all); ++row) {
    QRNNState& own = states.emplace_back(
        state.map([&](const at::Tensor& part) { return part.narrow(0, row, 1); }));
    if (own.history.defined()) {
      own.history = own.history.narrow(2, 0, all[row]->history_size());
    }
  }
  const at::Tensor output =
      run_layers(input, states, detail::checked_lengths(lengths, input, options.batch_first()));
  return {output, detail::join_states(states)};
}

}  // namespace torchqrnn
