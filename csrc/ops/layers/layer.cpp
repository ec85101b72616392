#include "ops/layers/layer.h"

#include <ATen/OpMathType.h>

#include "ops/common/dispatch.h"
#include "ops/scan/scan.h"
#include "ops/sequence/history.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {
namespace {

void check_pooling(const LayerOptions& options) {
  TORCH_CHECK_VALUE(options.gates >= 2 && options.gates <= kMaxGates,
                    "gate_count must be 2, 3 or 4, got ", options.gates);
  check_probability("zoneout", options.zoneout);
}

void check_layer_input(const at::Tensor& input, const at::Tensor& weight,
                       const LayerOptions& options) {
  check_pooling(options);
  check_positive("window", options.window);
  TORCH_CHECK(weight.dim() == 2 && weight.sym_size(0) % options.gates == 0 &&
                  weight.sym_size(1) % options.window == 0,
              "weight must have shape [", options.gates, " * hidden_size, ", options.window,
              " * input_size], got ", weight.sym_sizes());
  check_sequence("input", input, weight.sym_size(1) / options.window);
  check_matches_weight("input", input, weight);
}

using OutputAndCell = std::tuple<at::Tensor, at::Tensor>;

OutputAndCell pool_operator(const at::Tensor& gates, const OptionalTensor& cell,
                            const OptionalTensor& lengths, std::int64_t gate_count, double zoneout,
                            bool training, bool reverse, bool batch_first) {
  Pooled pooled =
      pool(gates, cell, lengths, {1, gate_count, zoneout, training, reverse, batch_first});
  return {std::move(pooled.output), std::move(pooled.last_cell)};
}

OutputAndCell layer_operator(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias, const OptionalTensor& cell,
                             const OptionalTensor& history, const OptionalTensor& lengths,
                             std::int64_t window, std::int64_t gate_count, double zoneout,
                             bool training, bool reverse, bool batch_first) {
  Pooled pooled = layer(input, weight, bias, cell, history, lengths,
                        {window, gate_count, zoneout, training, reverse, batch_first});
  return {std::move(pooled.output), std::move(pooled.last_cell)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> stream_operator(
    const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
    const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
    std::int64_t window, std::int64_t gate_count, double zoneout, bool training, bool reverse,
    bool batch_first) {
  return stream_layer(input, weight, bias, cell, history, lengths,
                      {window, gate_count, zoneout, training, reverse, batch_first});
}

}  // namespace

at::Tensor layer_input(const at::Tensor& input, const OptionalTensor& history,
                       const OptionalTensor& lengths, const LayerOptions& options) {
  if (options.window == 1 && !is_given(lengths)) {
    return input;
  }
  return window(input,
                is_given(history) ? OptionalTensor(history->to(input.scalar_type())) : std::nullopt,
                lengths, options.window, options.reverse, options.batch_first);
}

Pooled pool(const at::Tensor& gates, const OptionalTensor& cell, const OptionalTensor& lengths,
            const LayerOptions& options) {
  check_pooling(options);
  check_sequence("gates", gates);
  const c10::SymInt units = gates.sym_size(2) / options.gates;
  check_cell("hidden", cell, gates.sym_size(batch_dim(options.batch_first)), units, gates);
  ScanInputs inputs{gates, std::nullopt, std::nullopt, lengths, std::nullopt};
  if (is_given(cell)) {
    inputs.cell = cell->to(at::toOpMathType(gates.scalar_type()));
  }
  if (options.training && options.zoneout > 0) {
    inputs.mask = gates
                      .new_empty_symint({gates.sym_size(0), gates.sym_size(1), units},
                                        gates.options().dtype(at::kBool))
                      .bernoulli_(1 - options.zoneout);
  }
  auto [output, last_cell, last_output, checkpoints] =
      scan(inputs, {static_cast<Rule>(options.gates), options.reverse, options.batch_first,
                    options.training ? 1 : 1 - options.zoneout, options.like_lstm});
  return {std::move(output), std::move(last_cell), std::move(last_output)};
}

Pooled layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
             const OptionalTensor& cell, const OptionalTensor& history,
             const OptionalTensor& lengths, const LayerOptions& options) {
  check_layer_input(input, weight, options);
  const c10::SymInt batch = input.sym_size(batch_dim(options.batch_first));
  check_cell("hidden", cell, batch, weight.sym_size(0) / options.gates, input);
  if (is_given(history)) {
    check_state("history", *history, {options.window - 1, batch, input.sym_size(2)}, input);
  }
  const at::Tensor gates = linear_map(layer_input(input, history, lengths, options), weight, bias,
                                      options.like_lstm ? Precision::OfLstm : Precision::OfLinear);
  return pool(gates, cell, lengths, options);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> stream_layer(
    const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
    const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
    const LayerOptions& options) {
  check_layer_input(input, weight, options);
  const c10::SymInt batch = input.sym_size(batch_dim(options.batch_first));
  const std::array<c10::SymInt, 3> history_shape{1, batch,
                                                 input.sym_size(2) * (options.window - 1)};
  if (is_given(cell)) {
    check_state("state.cell", *cell, {1, batch, weight.sym_size(0) / options.gates}, input);
  }
  OptionalTensor steps;
  if (is_given(history)) {
    check_state("state.history", *history, history_shape, input);
    if (options.window > 1) {
      steps = layer_history(*history, 0, options.window, input.sym_size(2));
    }
  }
  Pooled pooled = layer(input, weight, bias, cell, steps, lengths, options);
  return {std::move(pooled.output), std::move(pooled.last_cell),
          options.window == 1
              ? input.new_empty_symint(history_shape)
              : flatten_history(latest_inputs(input, steps, lengths, options.window,
                                              options.reverse, options.batch_first))};
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define_composite(library,
                   "pool(Tensor gates, Tensor? cell=None, Tensor? lengths=None, int gate_count=3, "
                   "float zoneout=0., bool training=False, bool reverse=False, "
                   "bool batch_first=False) -> (Tensor, Tensor)",
                   TORCH_FN(pool_operator));
  const std::string arguments =
      "(Tensor input, Tensor weight, Tensor? bias, Tensor? cell, Tensor? history, Tensor? lengths, "
      "int window, int gate_count, float zoneout, bool training, bool reverse, bool batch_first)";
  define_composite(library, ("_layer" + arguments + " -> (Tensor, Tensor)").c_str(),
                   TORCH_FN(layer_operator));
  define_composite(library, ("_stream_layer" + arguments + " -> (Tensor, Tensor, Tensor)").c_str(),
                   TORCH_FN(stream_operator));
}

}  // namespace torchqrnn::ops
