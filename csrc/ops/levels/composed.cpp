// The pair's decomposition: a layer is a window, a linear map and a scan.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/record_function.h>

#include "ops/common/dispatch.h"
#include "ops/levels/level.h"
#include "ops/window/window.h"

namespace torchqrnn::ops::levels {
namespace {

/// A turning kind's gates are at least float32, since a rounded bias would turn a pair by the same
/// wrong angle at every step.
at::Tensor own_product(const Call& call, const Level& level, const at::Tensor& taps,
                       std::size_t row, int stage) {
  const Kind& kind = *level.kind;
  const bool turns = kind.rules[0].turns;
  const at::ScalarType dtype = turns ? at::toOpMathType(call.dtype) : call.dtype;
  const auto multiply = [&](const OptionalTensor& bias) {
    const at::Tensor weight = call.weights[row * kind.stages + stage].to(call.dtype);
    return linear_map(taps, weight, bias, kind.precision()).to(dtype);
  };
  const at::TensorList terms = call.biases_of(row);
  if (stage > 0 || terms.empty()) {
    return multiply(std::nullopt);
  }
  at::Tensor bias = turns ? terms[0].to(dtype) : terms[0];
  // A plain sum would hand both biases one gradient tensor, which callers may change in place.
  bias = (terms.size() > 1 ? bias - terms[1].neg() : bias).to(dtype);
  if (turns) {
    bias = bias * kind.bias_factors({level.stages[0].units, level.stages[1].units}, bias);
  }
  if (bias.dim() == 2) {
    return multiply(std::nullopt) + bias.unsqueeze(call.layout.time_dim());
  }
  return dtype == call.dtype ? multiply(bias) : multiply(std::nullopt) + bias;
}

/// Returns the output, the last cell and the last output.
std::array<at::Tensor, 3> run_layer(const Call& call, const Level& level, int direction,
                                    const at::Tensor& input, const OtherProduct& other) {
  const std::size_t row = level.row + direction;
  const SequenceLayout layout = level.layout_of(direction);
  const auto product = [&](int stage, const at::Tensor& steps, const at::Tensor& history) {
    const at::Tensor taps =
        taps_of(layout, steps, if_defined(history), stage == 0 ? level.window : kCellTaps);
    return other ? other(taps, row, stage) : own_product(call, level, taps, row, stage);
  };
  const auto first_cell = [&](int stage) {
    return call.cells.empty() ? at::Tensor() : call.cells[stage].narrow(0, row, 1);
  };
  const auto pool = [&](int stage, const at::Tensor& gates) {
    return scan(layout,
                {.x = gates,
                 .cell = if_defined(first_cell(stage)),
                 .mask = if_defined(level.stages[stage].masks[direction])},
                level.scan_options(stage));
  };
  const at::Tensor gates = product(0, input.to(call.dtype), call.history(row));
  if (!level.has_two_stages()) {
    const auto [output, last_cell, last_output, checkpoints] = pool(0, gates);
    return {output, last_cell, last_output};
  }
  const std::vector<at::Tensor> parts = gates.split({level.rows_of(0), level.rows_of(1)}, 2);
  const ScanOutputs first = pool(0, parts[0]);
  const at::Tensor cells = std::get<0>(first).to(call.dtype);
  const ScanOutputs second = pool(1, parts[1] + product(1, cells, first_cell(0)));
  const at::Tensor output = std::get<0>(second).to(call.dtype);
  return {level.kind->is_gru ? at::cat({output, cells}, 2) : output, std::get<1>(first),
          returns_second_cell(call, *level.kind) ? std::get<1>(second)
                                                 : std::get<2>(second).to(call.dtype)};
}

std::vector<at::Tensor> composed_kernel(const Call& call) {
  return composed(call);
}

}  // namespace

std::vector<at::Tensor> composed(const Call& call, const OtherProduct& product) {
  TORCH_CHECK(!call.trains(), "the composed form keeps nothing, so it takes no plan");
  TORCH_CHECK(Relaying::current() == nullptr,
              "SequenceParallel takes plain tensors, and has no transform or second derivatives");
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> results(kLaterInputs);
  Tensors last_cells;
  Tensors last_outputs;
  at::Tensor features = call.input;
  for (const Level& level : checked_levels(call)) {
    RECORD_FUNCTION("torchqrnn::composed_forward", c10::ArrayRef<const c10::IValue>());
    features = dropped(features, level.dropout_mask, call.dropout);
    if (level.row > 0 && call.returns_inputs) {
      results.push_back(features);
    }
    Tensors outputs;
    for (int direction = 0; direction < level.directions; ++direction) {
      const auto [output, cell, last_output] = run_layer(call, level, direction, features, product);
      outputs.push_back(output);
      last_cells.push_back(call.rounds_cells ? cell.to(call.dtype) : cell);
      last_outputs.push_back(last_output);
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
               TORCH_FN(Flat<>::forward<composed_kernel>));
  implement_composite(library, "_decomposed_levels", TORCH_FN(Flat<>::forward<composed_kernel>));
}

}  // namespace torchqrnn::ops::levels
