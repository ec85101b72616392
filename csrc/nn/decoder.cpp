#include "ops/layers/decoder.h"

#include <torchqrnn/nn/decoder.h>

#include "nn/arguments.h"
#include "nn/printing.h"
#include "ops/layers/pool.h"
#include "ops/sequence/history.h"
#include "ops/sequence/lengths.h"
#include "ops/window/window.h"

namespace torchqrnn {
namespace {

torch::nn::Linear linear_without_bias(std::int64_t in_features, std::int64_t out_features) {
  return torch::nn::Linear(torch::nn::LinearOptions(in_features, out_features).bias(false));
}

/// In half precision on a GPU, torch's own product can drop a few tokens from a weight's gradient.
at::Tensor apply_linear(const torch::nn::LinearImpl& linear, const at::Tensor& input) {
  return input.is_cuda() && c10::elementSize(ops::product_type(input)) == 2
             ? ops::own_linear(input, linear.weight, ops::if_defined(linear.bias))
             : at::linear(input, linear.weight, linear.bias);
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
  const auto history_size = [&](std::int64_t layers) {
    std::int64_t widest = 0;
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      widest = std::max(widest, (windows_[layer] - 1) * features(layer));
    }
    return widest;
  };
  if (state.cell.defined()) {
    ops::check_state("state.cell", state.cell, {depth, summaries.size(1), units}, input);
  }
  if (state.history.defined()) {
    ops::check_state("state.history", state.history,
                     {depth, summaries.size(1), history_size(depth)}, input);
  }
  ops::OptionalTensor lengths;
  if (memory_lengths.defined()) {
    lengths = ops::checked_lengths(memory_lengths, memory, batch_first, "memory_lengths");
  }
  const auto condition = [&](std::int64_t layer) {
    return apply_linear(conditions->at<torch::nn::LinearImpl>(layer), summaries[layer]);
  };

  // The lower layers are an ordinary stack.
  const std::int64_t last = depth - 1;
  at::Tensor x = input;
  QRNNState lower;
  if (last > 0) {
    std::vector<ops::Layer> layers;
    for (std::int64_t layer = 0; layer < last; ++layer) {
      const auto& linear = linears->at<torch::nn::LinearImpl>(layer);
      layers.push_back({&ops::kind_named("fo"),
                        windows_[layer],
                        false,
                        options.zoneout(),
                        is_training(),
                        {linear.weight}});
      layers.back().with("bias_ih", linear.bias).with("condition", condition(layer));
    }
    lower = state.map([&](const at::Tensor& part) { return part.narrow(0, 0, last); });
    if (lower.history.defined()) {
      lower.history = lower.history.narrow(2, 0, history_size(last));
    }
    std::tie(x, lower) = detail::run_with_state(
        {.data = input, .batch_first = batch_first}, layers, lower,
        {.dropout = options.dropout(), .training = is_training(), .feeds_more = true});
  }

  // The last layer's output gate comes after the attention.
  const ops::SequenceLayout layout{.batch_first = batch_first};
  const std::int64_t width = windows_[last];
  ops::OptionalTensor history;
  if (state.history.defined()) {
    history = ops::layer_history(state.history, last, width, features(last));
  }
  const at::Tensor gates = apply_linear(linears->at<torch::nn::LinearImpl>(last),
                                        ops::taps_of(layout, x, history, width)) +
                           condition(last).unsqueeze(layout.time_dim());
  const auto [cells, last_cell] = ops::pool(layout, gates.narrow(2, 0, 2 * units),
                                            state.cell.defined() ? state.cell[last] : at::Tensor(),
                                            "f", options.zoneout(), is_training());
  QRNNState next{last_cell, ops::flatten_history(ops::next_history(layout, x, history, width))};
  if (last > 0) {
    next = {at::cat({lower.cell, next.cell}), ops::join_histories({lower.history, next.history})};
  }
  const at::Tensor context =
      ops::attend(query ? apply_linear(*query, cells) : cells, memory, lengths, batch_first);
  return {gates.narrow(2, 2 * units, units).sigmoid() *
              (apply_linear(*from_context, context) + apply_linear(*from_cell, cells)),
          next};
}

}  // namespace torchqrnn
