// Operators that only programs and exports of earlier releases call, each over its successor.
#include "ops/common/dispatch.h"
#include "ops/layers/stack_operator.h"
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
  return ops::recurrence(f, x, first, std::nullopt, reverse, /*turns=*/false);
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
  Layer layer{&kind_with_gates(gate_count), window, reverse, zoneout, training, {weight}};
  const auto [output, state] = ops::stack(
      {.data = input, .lengths = lengths, .batch_first = batch_first, .lengths_are_checked = true},
      layer.with("bias_ih", bias.value_or(at::Tensor())), {{cell}, history}, StateForm::WithHistory,
      {});
  return {output, *state.cell, *state.history};
}

Pair layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
           const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
           std::int64_t window, std::int64_t gate_count, double zoneout, bool training,
           bool reverse, bool batch_first) {
  const auto [output, last_cell, latest] = stream_layer(
      input, weight, bias, is_given(cell) && cell->dim() == 2 ? cell->unsqueeze(0) : cell,
      is_given(history) && window > 1 ? OptionalTensor(flatten_history(*history)) : std::nullopt,
      lengths, window, gate_count, zoneout, training, reverse, batch_first);
  return {output, last_cell};
}

std::vector<at::Tensor> stack(const at::Tensor& input, at::TensorList weights,
                              at::TensorList biases, std::string_view form, at::IntArrayRef windows,
                              at::ArrayRef<double> zoneouts, const OptionalTensor& cell,
                              const OptionalTensor& last_output, const OptionalTensor& history,
                              const OptionalTensor& lengths, const OptionalTensor& resets,
                              bool training, bool batch_first, bool bidirectional, double dropout,
                              OptionalTensors projections, OptionalTensors conditions,
                              OptionalTensors saved_inputs, OptionalTensors packing,
                              std::string_view poolings, at::IntArrayRef reversed, bool dense,
                              bool feeds_more, OptionalTensors cell_weights,
                              OptionalTensors cell_biases, std::int64_t chunks) {
  static constexpr std::int64_t kNarrow = 1;
  static constexpr double kNoZoneout = 0;
  const bool is_lstm = form == "lstm" || form == "lstm_with_history";
  std::string names;
  std::vector<std::int64_t> directions = reversed.vec();
  std::vector<at::Tensor> parameters;
  for (std::size_t row = 0; row < weights.size(); ++row) {
    if (reversed.empty()) {
      directions.push_back(is_lstm && bidirectional && row % 2 == 1 ? 1 : 0);
    }
    for (const auto& [name, list] : {std::pair("weight_ih", OptionalTensors(weights)),
                                     {"weight_hh", cell_weights},
                                     {"bias_ih", biases},
                                     {"bias_hh", cell_biases},
                                     {"weight_hr", projections},
                                     {"condition", conditions}}) {
      if (list && !list->empty()) {
        parameters.push_back(of_layer(name, *list, row, weights.size()));
        names += row > 0 ? "" : c10::str(names.empty() ? "" : " ", name);
      }
    }
  }
  if (is_lstm) {
    poolings = names.find("weight_hh") == std::string::npos ? "lstm" : "two_stages";
    form = form == "lstm" ? "cells" : "stream";
  }
  return stack_operator(input, lengths, resets, packing, parameters, names, poolings,
                        windows.empty() ? at::IntArrayRef(kNarrow) : windows, directions,
                        zoneouts.empty() ? at::ArrayRef<double>(kNoZoneout) : zoneouts, training,
                        batch_first, form == "stream" ? "with_history" : form, cell, last_output,
                        history, saved_inputs, bidirectional, dense, dropout, feeds_more, chunks);
}

std::vector<at::Tensor> lstm_stack(const at::Tensor& input, const OptionalTensor& h_0,
                                   const OptionalTensor& c_0, const OptionalTensor& history,
                                   const OptionalTensor& lengths, at::TensorList weights,
                                   at::TensorList biases, at::TensorList projections,
                                   std::int64_t window, double dropout, double zoneout,
                                   bool training, bool bidirectional, bool batch_first,
                                   bool carry_history) {
  return stack(input, weights, biases, carry_history ? "lstm_with_history" : "lstm", window,
               zoneout, c_0, h_0, history, lengths, {}, training, batch_first, bidirectional,
               dropout, projections, {}, {}, {}, "", {}, false, false, {}, {}, 0);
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
  implement_composite(library, "_stack", TORCH_FN(stack));
}

}  // namespace torchqrnn::ops::released
