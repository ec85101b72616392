// Operators that only programs and exports of earlier releases call, each over its successor.
#include "ops/common/dispatch.h"
#include "ops/layers/lstm.h"
#include "ops/layers/stack_checks.h"
#include "ops/scan/recurrence.h"
#include "ops/sequence/history.h"
#include "ops/window/window.h"

namespace torchqrnn::ops::released {
namespace {

using Pair = std::tuple<at::Tensor, at::Tensor>;
using Triple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

SequenceLayout padded(const OptionalTensor& lengths, bool reverse, bool batch_first) {
  return {.lengths = lengths, .batch_first = batch_first, .reverse = reverse};
}

template <decltype(&call_scan) Scan>
ScanOutputs scan(const at::Tensor& x, const OptionalTensor& f, const OptionalTensor& cell,
                 const OptionalTensor& lengths, const OptionalTensor& mask, std::int64_t rule,
                 bool reverse, bool batch_first, double gate_scale, bool lstm_sign,
                 bool keep_checkpoints) {
  return Scan(padded(lengths, reverse, batch_first), {x, f, cell, mask},
              {rule_numbered(rule), gate_scale, lstm_sign}, keep_checkpoints);
}

ScanGrads scan_backward(const at::Tensor& grad_output, const OptionalTensor& grad_last_cell,
                        const OptionalTensor& grad_last_output, const at::Tensor& checkpoints,
                        const at::Tensor& x, const OptionalTensor& f, const OptionalTensor& lengths,
                        const OptionalTensor& mask, std::int64_t rule, bool reverse,
                        bool batch_first, double gate_scale, bool lstm_sign) {
  return ops::scan_backward(
      padded(lengths, reverse, batch_first), {grad_output, grad_last_cell, grad_last_output},
      {.x = x, .f = f, .mask = mask}, checkpoints, {rule_numbered(rule), gate_scale, lstm_sign});
}

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      bool reverse) {
  return ops::recurrence(f, x, first, std::nullopt, reverse);
}

template <decltype(&window) Function>
at::Tensor over_window(const at::Tensor& input, const OptionalTensor& history,
                       const OptionalTensor& lengths, std::int64_t width, bool reverse,
                       bool batch_first) {
  return Function(padded(lengths, reverse, batch_first), input, history, width);
}

Pair window_backward(const at::Tensor& grad, const OptionalTensor& lengths, std::int64_t width,
                     bool reverse, bool batch_first, bool with_history) {
  return ops::window_backward(padded(lengths, reverse, batch_first), grad, with_history, width);
}

Triple stream_layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& cell, const OptionalTensor& history,
                    const OptionalTensor& lengths, std::int64_t window, std::int64_t gate_count,
                    double zoneout, bool training, bool reverse, bool batch_first) {
  const Layer layer{.weight = weight,
                    .bias = bias,
                    .window = window,
                    .reverse = reverse,
                    .pooling = {pooling_with_gates(gate_count), zoneout, training}};
  const std::vector<at::Tensor> results = stack(
      {.data = input, .lengths = lengths, .batch_first = batch_first, .lengths_are_checked = true},
      layer, {.cell = cell, .history = history}, {.form = StateForm::Stream});
  return {results[0], results[1], results[2]};
}

Pair layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
           const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
           std::int64_t window, std::int64_t gate_count, double zoneout, bool training,
           bool reverse, bool batch_first) {
  const Layer layer{.weight = weight,
                    .bias = bias,
                    .window = window,
                    .pooling = {pooling_with_gates(gate_count), zoneout, training}};
  const SequenceLayout layout = padded(lengths, reverse, batch_first);
  check_layers({input}, layer, {});
  check_cell("hidden", cell, layout.rows(input), layer.cell_size(), input);
  Pooled pooled = run_layer(layout, input, layer, {cell, history});
  return {std::move(pooled.output), std::move(pooled.last_cell)};
}

std::vector<at::Tensor> lstm_stack(const at::Tensor& input, const OptionalTensor& h_0,
                                   const OptionalTensor& c_0, const OptionalTensor& history,
                                   const OptionalTensor& lengths, at::TensorList weights,
                                   at::TensorList biases, at::TensorList projections,
                                   std::int64_t window, double dropout, double zoneout,
                                   bool training, bool bidirectional, bool batch_first,
                                   bool carry_history) {
  const StackOptions options{.form = carry_history ? StateForm::LstmWithHistory : StateForm::Lstm,
                             .bidirectional = bidirectional,
                             .dropout = dropout,
                             .training = training};
  return stack(
      {.data = input, .lengths = lengths, .batch_first = batch_first, .lengths_are_checked = true},
      lstm_layers({weights, biases, projections}, window, zoneout, options), {c_0, h_0, history},
      options);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_scan", TORCH_FN(scan<call_scan>));
  implement_composite(library, "_decomposed_scan", TORCH_FN(scan<decomposed_scan>));
  implement_composite(library, "_scan_backward", TORCH_FN(scan_backward));
  implement_composite(library, "_recurrence", TORCH_FN(recurrence));
  implement_composite(library, "_decomposed_window", TORCH_FN(over_window<decomposed_window>));
  implement_composite(library, "_window_backward", TORCH_FN(window_backward));
  implement_composite(library, "_next_history", TORCH_FN(over_window<next_history>));
  implement_composite(library, "_layer", TORCH_FN(layer));
  implement_composite(library, "_stream_layer", TORCH_FN(stream_layer));
  implement_composite(library, "_lstm_stack", TORCH_FN(lstm_stack));
}

}  // namespace torchqrnn::ops::released
