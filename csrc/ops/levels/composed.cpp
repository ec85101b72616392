// The composed path: each stage as a window, a linear map and a scan. Those operators can be looked
// through, so this serves torch.func, second derivatives, tensor subclasses and exports.
#include <ATen/record_function.h>

#include "ops/levels/level.h"
#include "ops/linear.h"
#include "ops/sequence/window.h"

namespace torchqrnn::ops::levels {
namespace {

/// A turning kind's gates are at least float32, since a rounded bias would turn a pair by the same
/// wrong angle at every step.
at::Tensor gates_from_weights(const Call& call, const Shape& shape, const at::Tensor& windows,
                              std::size_t layer, int stage) {
  const Kind& kind = *shape.kind;
  const bool turns = kind.rules[0].turns;
  const at::ScalarType dtype = turns ? shape.cell_type() : call.dtype;
  const auto multiply = [&](const OptionalTensor& bias) {
    const at::Tensor weight = call.weights[layer * kind.stages + stage].to(call.dtype);
    return linear_map(windows, weight, bias, kind.precision()).to(dtype);
  };
  const at::TensorList terms = call.biases_of(layer);
  if (stage > 0 || terms.empty()) {
    return multiply(std::nullopt);
  }
  at::Tensor bias = turns ? terms[0].to(dtype) : terms[0];
  // A plain sum would hand both biases one gradient tensor, which callers may change in place.
  bias = (terms.size() > 1 ? bias - terms[1].neg() : bias).to(dtype);
  if (turns) {
    bias = bias * kind.bias_factors(shape.units, bias);
  }
  if (call.has_bias_per_sequence()) {
    return multiply(std::nullopt) + bias.unsqueeze(call.layout.time_dim());
  }
  return dtype == call.dtype ? multiply(bias) : multiply(std::nullopt) + bias;
}

/// Returns the output, the last cell and the last output.
std::array<at::Tensor, 3> run_layer(const Call& call, const Shape& shape, int direction,
                                    const at::Tensor& input) {
  const std::size_t layer = shape.layer(direction);
  const SequenceLayout layout = shape.layout_of(direction);
  const auto gates_of = [&](int stage, const at::Tensor& steps, const at::Tensor& history) {
    const at::Tensor windows =
        linear_input(layout, steps, if_defined(history), stage == 0 ? shape.window : kCellTaps);
    return call.quantized.empty() ? gates_from_weights(call, shape, windows, layer, stage)
                                  : call.quantized[layer * call.stages() + stage](windows);
  };
  const auto first_cell = [&](int stage) {
    return call.cells.empty() ? at::Tensor() : call.cells[stage].narrow(0, layer, 1);
  };
  const auto pool = [&](int stage, const at::Tensor& gates) {
    return scan(layout,
                {.x = gates,
                 .cell = if_defined(first_cell(stage)),
                 .mask = if_defined(entry(call.zoneout_masks, layer * call.stages() + stage))},
                shape.scan_options(stage));
  };
  const at::Tensor gates = gates_of(0, input.to(call.dtype), call.history_of(layer));
  if (!shape.has_two_stages()) {
    const auto [output, last_cell, last_output, checkpoints] = pool(0, gates);
    return {output, last_cell, last_output};
  }
  const std::vector<at::Tensor> parts = gates.split({shape.rows_of(0), shape.rows_of(1)}, 2);
  const ScanOutputs first = pool(0, parts[0]);
  const at::Tensor cells = std::get<0>(first).to(call.dtype);
  const ScanOutputs second = pool(1, parts[1] + gates_of(1, cells, first_cell(0)));
  const at::Tensor output = std::get<0>(second).to(call.dtype);
  return {shape.kind->is_gru ? at::cat({output, cells}, 2) : output, std::get<1>(first),
          call.returns_second_cell() ? std::get<1>(second) : std::get<2>(second).to(call.dtype)};
}

/// Only the kernels can walk a ragged batch. So this pads one, and takes the results' tokens back.
std::vector<at::Tensor> composed_by_padding(const Call& ragged) {
  const SequenceLayout& layout = ragged.layout;
  const at::Tensor lengths = sequence_lengths(layout, ragged.input);
  const std::int64_t longest = layout.longest ? *layout.longest : lengths.max().item().toLong();
  const at::Tensor steps = at::arange(longest, lengths.options()).unsqueeze(1);
  const auto pad = [&](const at::Tensor& tokens) { return gather_steps(tokens, steps, layout); };
  const std::vector<at::Tensor> zoneout_masks = c10::fmap(ragged.zoneout_masks, pad);
  const std::vector<at::Tensor> dropout_masks = c10::fmap(ragged.dropout_masks, pad);
  Call padded = ragged;
  padded.input = pad(ragged.input);
  padded.zoneout_masks = zoneout_masks;
  padded.dropout_masks = dropout_masks;
  padded.layout = {lengths, layout.has_resets() ? pad(*layout.resets) : OptionalTensor()};
  std::vector<at::Tensor> results = composed(padded);

  const at::Tensor places = layout.tokens->select(0, 0);
  const at::Tensor owners = layout.tokens->select(0, 1);
  const at::Tensor times = step_numbers(owners).squeeze(1) - layout.bounds->index_select(0, owners);
  const at::Tensor rows = (times * lengths.size(0) + owners).index_select(0, places.argsort());
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (index == kOutput || index >= kLaterInputs) {
      results[index] = results[index].flatten(0, 1).index_select(0, rows).unsqueeze(1);
    }
  }
  return results;
}

}  // namespace

std::vector<at::Tensor> composed(const Call& call) {
  TORCH_CHECK(!call.trains(), "the composed path saves nothing, so it takes no plan");
  TORCH_CHECK(CurrentRelay::get() == nullptr,
              "SequenceParallel takes plain tensors, and has no transform or second derivatives");
  const PerLevel<Shape> shapes = checked_shapes(call);
  if (call.layout.is_ragged()) {
    return composed_by_padding(call);
  }
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> results(kLaterInputs);
  Tensors last_cells;
  Tensors last_outputs;
  at::Tensor features = call.input;
  for (std::size_t depth = 0; depth < shapes.size(); ++depth) {
    RECORD_FUNCTION("torchqrnn::composed_forward", c10::ArrayRef<const c10::IValue>());
    features = dropped(call, depth, features);
    if (depth > 0 && call.returns_inputs) {
      results.push_back(features);
    }
    Tensors outputs;
    for (int direction = 0; direction < shapes[depth].directions; ++direction) {
      const auto [output, cell, last] = run_layer(call, shapes[depth], direction, features);
      outputs.push_back(output);
      last_cells.push_back(call.rounds_cells ? cell.to(call.dtype) : cell);
      last_outputs.push_back(last);
    }
    features = joined(outputs, 2);
  }
  results[kOutput] = features;
  results[kLastCells] = joined(last_cells, 0);
  results[kLastOutputs] = joined(last_outputs, 0);
  return results;
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_levels", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(WithCall<composed>::kernel));
  implement_composite(library, "_decomposed_levels", TORCH_FN(WithCall<composed>::kernel));
}

}  // namespace torchqrnn::ops::levels
