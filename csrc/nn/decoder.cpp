#include <torchqrnn/nn/decoder.h>

#include "nn/common.h"
#include "ops/linear.h"
#include "ops/plain.h"

namespace torchqrnn {
namespace {

torch::nn::Linear linear_without_bias(std::int64_t in_features, std::int64_t out_features) {
  return torch::nn::Linear(torch::nn::LinearOptions(in_features, out_features).bias(false));
}

at::Tensor apply_linear(const torch::nn::LinearImpl& linear, const at::Tensor& input) {
  return ops::linear_map(input, linear.weight, ops::if_defined(linear.bias),
                         ops::Precision::OfLinear);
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
    const std::int64_t features = layer == 0 ? options.input_size() : units;
    linears->push_back(torch::nn::Linear(windows_[layer] * features, 3 * units));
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
  detail::OptionPrinter(stream, "QRNNDecoder")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("memory_size", options.memory_size())
      .add("num_layers", options.num_layers(), 1)
      .add("window", at::IntArrayRef(windows_), std::vector<std::int64_t>(windows_.size(), 2))
      .add("dropout", options.dropout(), 0)
      .add("zoneout", options.zoneout(), 0)
      .add("batch_first", options.batch_first(), false);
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
  const std::int64_t batch = summaries.size(1);
  std::vector<ops::Layer> layers;
  std::int64_t history_size = 0;
  for (std::int64_t index = 0; index < depth; ++index) {
    const auto& linear = linears->at<torch::nn::LinearImpl>(index);
    // The last layer's output gate comes after the attention.
    const ops::Kind& kind = ops::kind_named(index + 1 < depth ? "fo" : "f");
    layers.push_back({&kind,
                      windows_[index],
                      false,
                      options.zoneout(),
                      is_training(),
                      {linear.weight},
                      {linear.bias}});
    history_size = std::max(history_size, layers.back().history_size());
  }
  if (state.cell.defined()) {
    ops::check_state("state.cell", state.cell, {depth, batch, units}, input);
  }
  if (state.history.defined()) {
    ops::check_state("state.history", state.history, {depth, batch, history_size}, input);
  }
  ops::OptionalTensor lengths;
  if (memory_lengths.defined()) {
    lengths = ops::checked_lengths(memory_lengths, memory, batch_first, "memory_lengths");
  }
  std::vector<at::Tensor> terms(depth);
  for (std::int64_t index = 0; index < depth; ++index) {
    terms[index] = apply_linear(conditions->at<torch::nn::LinearImpl>(index), summaries[index]);
  }
  const ops::DecoderResult last =
      ops::run_decoder_layers(input, layers, terms, {{state.cell}, state.history}, batch_first,
                              {.dropout = options.dropout(), .training = is_training()});
  const at::Tensor& cells = last.output;
  const at::Tensor context =
      ops::attend(query ? apply_linear(*query, cells) : cells, memory, lengths, batch_first);
  const at::Tensor output_gate = last.last_gates.narrow(2, 2 * units, units).sigmoid();
  return {output_gate * (apply_linear(*from_context, context) + apply_linear(*from_cell, cells)),
          QRNNState{*last.state.cell, *last.state.history}};
}

}  // namespace torchqrnn
