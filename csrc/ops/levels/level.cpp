#include "ops/levels/level.h"

#include <ATen/OpMathType.h>
#include <ATen/record_function.h>

#include "kernels/cuda/sm90/tiling.h"
#include "ops/levels/operands.h"
#include "ops/levels/pieces.h"
#include "ops/levels/portable.h"
#include "ops/levels/products.h"
#include "ops/levels/scans.h"

namespace torchqrnn::ops::levels {
namespace {

/// The last stage's part of each direction, in a joined matrix with contiguous rows.
PerDirection<at::Tensor> sides_of(const Level& level, const at::Tensor& matrix) {
  const at::Tensor joined = steps_of(matrix, level.input);
  const auto own = [&](int direction) {
    return stage_of(level, level.last_stage(), side_of(level, direction, joined));
  };
  return {own(0), level.directions > 1 ? own(1) : at::Tensor()};
}

at::Tensor fused_forward(Level& level, const StageStates& states) {
  const auto run_stage = [&](int stage, const PerDirection<at::Tensor>& outputs) {
    backend_of(level.input).fused_forward(level, stage, states[stage], outputs);
  };
  if (level.has_two_stages()) {
    run_stage(0, {allocate_cells(level, 0),
                  level.directions > 1 ? allocate_cells(level, 1) : at::Tensor()});
  }
  at::Tensor output = allocate_output(level);
  run_stage(level.last_stage(), sides_of(level, matrix_of(output)));
  for (int direction = 0; level.kind->is_gru && direction < level.directions; ++direction) {
    output_cells(level, direction, side_of(level, direction, output));
  }
  return output;
}

at::Tensor with_contiguous_rows(const at::Tensor& steps) {
  constexpr std::int64_t kLongestPitch = 1 << 28;
  const at::Tensor rows = rows_of(steps);
  return rows.stride(1) == 1 && rows.stride(0) < kLongestPitch
             ? rows
             : rows.clone(at::MemoryFormat::Contiguous);
}

void fused_backward(const Level& level, at::Tensor output_grad, const StageStates& states,
                    const Wanted& wanted, Grads& grads) {
  const Backend& backend = backend_of(level.input);
  GateGrads gates{.bias_sums = wanted.biases ? backend.allocate_bias_sums(level) : at::Tensor()};
  for (int group = 0; group < level.groups(); ++group) {
    gates.of_groups[group] = allocate_gate_grads(level, group);
  }
  const int last = level.last_stage();
  backend.fused_backward(level, last, states[last],
                         sides_of(level, with_contiguous_rows(output_grad)), gates);
  if (level.has_two_stages()) {
    PerDirection<at::Tensor> cells;
    for (int direction = 0; direction < level.directions; ++direction) {
      cells[direction] = with_output_grad(
          level,
          cell_grads(level, direction, gates.of_groups[level.group_of(direction)], wanted, grads),
          side_of(level, direction, output_grad));
    }
    backend.fused_backward(level, 0, states[0], cells, gates);
  }
  output_grad.reset();
  const at::Tensor biases = wanted.biases ? backend.sum_rows(gates.bias_sums) : at::Tensor();
  for (int direction = 0; wanted.biases && direction < level.directions; ++direction) {
    grads.biases[direction] = part(biases, 0, direction * level.gate_rows, level.gate_rows);
  }
  for (int group = 0; group < level.groups(); ++group) {
    add_product_grads(level, group, std::exchange(gates.of_groups[group], {}), wanted, grads);
  }
}

}  // namespace

Level Level::over_cells(int direction) const {
  const Cells& own = cells[direction];
  return {.layout = layout,
          .kind = kind,
          .reverse = {reverse[direction]},
          .window = kCellTaps,
          .features = stages[0].units,
          .gate_rows = rows_of(1),
          .dtype = dtype,
          .weight_grad_type = weight_grad_type,
          .tf32 = tf32,
          .padded_features = padded_cells,
          .padded_gate_rows = own.weight.size(0),
          .input = own.steps,
          .weights = {own.weight},
          .histories = {own.first}};
}

void* States::of(const at::Tensor& all, int direction) const {
  if (!all.defined()) {
    return nullptr;
  }
  const std::int64_t sequence = (row + direction) * all.size(1) + first_sequence;
  return address(all, sequence * all.size(2));
}

c10::SymInt count_checkpoints(const Level& level, int stage, const at::Tensor& input) {
  namespace sm90 = kernels::cuda::sm90;
  const SequenceLayout& layout = level.layout;
  const std::int64_t units = level.stages[stage].units;
  if (level.keeps_gates) {
    return checkpoint_size(layout, input, level.kind->rules[stage], units) * level.directions;
  }
  return sm90::count_checkpoints(layout.steps(input), layout.sequences(input), layout.is_ragged(),
                                 level.kind->rules[stage].gates, units) *
         level.directions;
}

void allocate_checkpoints(Level& level, const at::Tensor& input) {
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    level.stages[stage].checkpoints =
        allocate({count_checkpoints(level, stage, input).expect_int()}, input,
                 at::toOpMathType(level.dtype));
  }
}

at::Tensor forward(Level& level, const StageStates& states, bool training) {
  const bool is_fused = level.path == Path::Fused;
  RECORD_FUNCTION(is_fused ? "torchqrnn::fused_forward" : "torchqrnn::portable_forward",
                  c10::ArrayRef<const c10::IValue>());
  if (training) {
    allocate_checkpoints(level, level.input);
  }
  if (is_fused) {
    return fused_forward(level, states);
  }
  return !training && states[0].relay == nullptr && suits_pieces(level)
             ? forward_in_pieces(level, states)
             : portable_forward(level, states, training);
}

void backward(const Level& level, at::Tensor output_grad, const StageStates& states,
              const Wanted& wanted, Grads& grads) {
  const bool is_fused = level.path == Path::Fused;
  RECORD_FUNCTION(is_fused ? "torchqrnn::fused_backward" : "torchqrnn::portable_backward",
                  c10::ArrayRef<const c10::IValue>());
  (is_fused ? fused_backward : portable_backward)(level, std::move(output_grad), states, wanted,
                                                  grads);
}

}  // namespace torchqrnn::ops::levels
