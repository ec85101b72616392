#include "ops/layers/decoder.h"

#include <torchqrnn/nn/decoder.h>

#include "nn/arguments.h"
#include "ops/layers/layer.h"
#include "ops/sequence/history.h"

namespace torchqrnn {
namespace {

torch::nn::Linear linear_without_bias(std::int64_t in_features, std::int64_t out_features) {
  return torch::nn::Linear(torch::nn::LinearOptions(in_features, out_features).bias(false));
}

}  // namespace

QRNNDecoderImpl::QRNNDecoderImpl(QRNNDecoderOptions options) : options(std::move(options)) {
  QRNNDecoderImpl::reset();
}

void QRNNDecoderImpl::reset() {
  const std::int64_t units = options.hidden_size();
  const std::int64_t memory_size = options.memory_size();
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", units);
  ops::check_positive("memory_size", memory_size);
  ops::check_positive("num_layers", options.num_layers());
  ops::check_probability("dropout", options.dropout());
  ops::check_probability("zoneout", options.zoneout());
  windows_ = options.window().per_layer(options.num_layers());
  linears = register_module("linears", torch::nn::ModuleList());
  for (std::int64_t layer = 0; layer < options.num_layers(); ++layer) {
    linears->push_back(torch::nn::Linear(windows_[layer] * features(layer), 3 * units));
  }
  conditions = register_module("conditions", torch::nn::ModuleList());
  for (std::int64_t layer = 0; layer < options.num_layers(); ++layer) {
    conditions->push_back(linear_without_bias(memory_size, 3 * units));
  }
  if (memory_size != units) {
    // c · (P m) = (Pᵀ c) · m, and projecting the query costs less at each decoded step.
    query = register_module("query", linear_without_bias(units, memory_size));
  }
  from_context = register_module("from_context", linear_without_bias(memory_size, units));
  from_cell = register_module("from_cell", linear_without_bias(units, units));
}

void QRNNDecoderImpl::reset_parameters() {
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* linear = module->as<torch::nn::Linear>()) {
      linear->reset_parameters();
    }
  }
}

void QRNNDecoderImpl::pretty_print(std::ostream& stream) const {
  stream << "torchqrnn::QRNNDecoder";
}

std::tuple<at::Tensor, QRNNState> QRNNDecoderImpl::forward(const at::Tensor& input,
                                                           const at::Tensor& memory,
                                                           const at::Tensor& encoder_final,
                                                           const QRNNState& state,
                                                           const at::Tensor& memory_lengths) {
  const bool batch_first = options.batch_first();
  const std::int64_t depth = options.num_layers();
  const std::int64_t units = options.hidden_size();
  ops::check_sequence("input", input, options.input_size());
  const at::Tensor summaries = ops::decoder_summaries(
      input, memory, encoder_final, from_cell->weight, depth, options.memory_size(), batch_first);
  std::int64_t history_size = 0;
  for (std::int64_t layer = 0; layer < depth; ++layer) {
    history_size = std::max(history_size, (windows_[layer] - 1) * features(layer));
  }
  detail::check_stack_state(state, depth, units, history_size, input, summaries.size(1));
  const at::Tensor lengths =
      detail::checked_lengths(memory_lengths, memory, batch_first, "memory_lengths");

  at::Tensor x = input;
  at::Tensor gates;
  std::vector<QRNNState> states;
  for (std::int64_t layer = 0; layer < depth; ++layer) {
    // The last layer's output gate comes after the attention.
    const bool is_last = layer == depth - 1;
    const ops::LayerOptions step{windows_[layer], is_last ? 2 : 3, options.zoneout(),
                                 is_training(),   false,           batch_first};
    ops::OptionalTensor history;
    if (state.history.defined()) {
      history = ops::layer_history(state.history, layer, step.window, features(layer));
    }
    gates =
        linears->at<torch::nn::LinearImpl>(layer).forward(ops::layer_input(x, history, {}, step)) +
        conditions->at<torch::nn::LinearImpl>(layer)
            .forward(summaries[layer])
            .unsqueeze(ops::time_dim(batch_first));
    const ops::Pooled pooled =
        ops::pool(gates.narrow(2, 0, step.gates * units),
                  state.cell.defined() ? state.cell[layer] : at::Tensor(), {}, step);
    states.push_back({pooled.last_cell, ops::flatten_history(ops::latest_inputs(
                                            x, history, {}, step.window, false, batch_first))});
    x = at::dropout(pooled.output, options.dropout(), is_training() && !is_last);
  }
  const at::Tensor context = ops::attend(query ? query(x) : x, memory, lengths, batch_first);
  return {gates.narrow(2, 2 * units, units).sigmoid() * (from_context(context) + from_cell(x)),
          detail::join_states(states)};
}

}  // namespace torchqrnn
