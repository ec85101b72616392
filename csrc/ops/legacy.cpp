// Operators that only programs stored by older versions call. Each is written in terms of today's
// operators, and knows nothing of the engine behind them.
#include "ops/sequence/window.h"
#include "ops/stack/stack.h"

namespace torchqrnn::ops::legacy {
namespace {

ScanOutputs scan(const at::Tensor& x, const OptionalTensor& f, const OptionalTensor& cell,
                 const OptionalTensor& lengths, const OptionalTensor& mask, std::int64_t rule,
                 bool reverse, bool batch_first, double gate_scale, bool lstm_sign,
                 bool keep_checkpoints) {
  return call_scan({.lengths = lengths, .batch_first = batch_first, .reverse = reverse},
                   {x, f, cell, mask}, {rule_numbered(rule), gate_scale, lstm_sign},
                   keep_checkpoints);
}

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      bool reverse) {
  return ops::recurrence(f, x, first, std::nullopt, reverse, /*turns=*/false);
}

at::Tensor next_history(const at::Tensor& input, const OptionalTensor& history,
                        const OptionalTensor& lengths, std::int64_t width, bool reverse,
                        bool batch_first) {
  return ops::next_history({.lengths = lengths, .batch_first = batch_first, .reverse = reverse},
                           input, history, width);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> stream_layer(
    const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
    const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
    std::int64_t window, std::int64_t gate_count, double zoneout, bool training, bool reverse,
    bool batch_first) {
  const std::vector<at::Tensor> results = run_stack(
      input, lengths, {}, {}, {weight, bias.value_or(at::Tensor())}, "weight_ih bias_ih",
      kind_with_gates(gate_count).name, window, std::int64_t{reverse ? 1 : 0}, zoneout, training,
      batch_first, "with_history", cell, {}, history, {}, false, false, 0, false, 0);
  return {results[0], results[1], results[2]};
}

std::tuple<at::Tensor, at::Tensor> layer(const at::Tensor& input, const at::Tensor& weight,
                                         const OptionalTensor& bias, const OptionalTensor& cell,
                                         const OptionalTensor& history,
                                         const OptionalTensor& lengths, std::int64_t window,
                                         std::int64_t gate_count, double zoneout, bool training,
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
        parameters.push_back(list->at(list->size() == 1 ? 0 : row));
        names += row > 0 ? "" : c10::str(names.empty() ? "" : " ", name);
      }
    }
  }
  if (is_lstm) {
    poolings = names.find("weight_hh") == std::string::npos ? "lstm" : "two_stages";
    form = form == "lstm" ? "cells" : "stream";
  }
  return run_stack(input, lengths, resets, packing, parameters, names, poolings,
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
  const auto define = [&](const std::string& schema, auto function,
                          std::vector<at::Tag> tags = {}) {
    tags.push_back(at::Tag::pt2_compliant_tag);
    library.def(schema.c_str(), std::as_const(tags));
    implement_composite(library, schema.substr(0, schema.find('(')).c_str(), function);
  };
  define(
      "_scan(Tensor x, Tensor? f, Tensor? cell, Tensor? lengths, Tensor? mask, int rule, "
      "bool reverse, bool batch_first, float gate_scale, bool lstm_sign, bool keep_checkpoints) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      TORCH_FN(scan));
  define("_recurrence(Tensor f, Tensor x, Tensor first, bool reverse) -> Tensor",
         TORCH_FN(recurrence));
  define(
      "_next_history(Tensor input, Tensor? history, Tensor? lengths, int width, bool reverse, "
      "bool batch_first) -> Tensor",
      TORCH_FN(next_history));
  const std::string arguments =
      "(Tensor input, Tensor weight, Tensor? bias, Tensor? cell, Tensor? history, Tensor? lengths, "
      "int window, int gate_count, float zoneout, bool training, bool reverse, bool batch_first)";
  define("_layer" + arguments + " -> (Tensor, Tensor)", TORCH_FN(layer));
  define("_stream_layer" + arguments + " -> (Tensor, Tensor, Tensor)", TORCH_FN(stream_layer));
  define(
      "_lstm_stack(Tensor input, Tensor? h_0, Tensor? c_0, Tensor? history, Tensor? lengths, "
      "Tensor[] weights, Tensor[] biases, Tensor[] projections, int window, float dropout, "
      "float zoneout, bool training, bool bidirectional, bool batch_first, bool carry_history) -> "
      "Tensor[]",
      TORCH_FN(lstm_stack));
  define(
      "_stack(Tensor input, Tensor[] weights, Tensor[] biases, str form, int[] windows, "
      "float[] zoneouts, Tensor? cell=None, Tensor? last_output=None, Tensor? history=None, "
      "Tensor? lengths=None, Tensor? resets=None, *, bool training=False, bool batch_first=False, "
      "bool bidirectional=False, float dropout=0., Tensor[]? projections=None, "
      "Tensor[]? conditions=None, Tensor[]? saved_inputs=None, Tensor[]? packing=None, "
      "str poolings='fo', int[] reversed=[], bool dense=False, bool feeds_more=False, "
      "Tensor[]? cell_weights=None, Tensor[]? cell_biases=None, int chunks=0) -> Tensor[]",
      TORCH_FN(stack), {at::Tag::nondeterministic_seeded});
}

}  // namespace torchqrnn::ops::legacy
