// What the pair refuses. A stack has checked its caller's arguments already, in the caller's words.
#include <ATen/OpMathType.h>

#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {
namespace {

void check_counts(const Call& call, const Kind& kind) {
  const std::size_t depth = call.windows.size();
  const std::size_t layers = call.reversed.size();
  TORCH_CHECK(depth > 0 && (layers == depth || layers == 2 * depth) &&
                  call.weights.size() == layers * kind.stages,
              "each window must have one layer or two, and each layer a weight for each stage");
  const auto check_optional = [](const char* name, std::size_t count, std::size_t expected) {
    TORCH_CHECK(count == 0 || count == expected, name, " must have no entry or ", expected,
                ", got ", count);
  };
  check_optional("cells", call.cells.size(), kind.stages);
  check_optional("histories", call.histories.size(),
                 layers - call.directions() * std::ranges::count(call.windows, 1));
  check_optional("biases", call.biases.size(), call.bias_terms() == 2 ? 2 * layers : layers);
  check_optional("zoneout_masks", call.zoneout_masks.size(), call.weights.size());
  check_optional("dropout_masks", call.dropout_masks.size(), depth - 1);
  check_optional("plan", call.plan.size(), kKeepsGates + depth);
}

at::Tensor checked_mask(const Call& call, at::TensorList masks, std::size_t index,
                        std::int64_t units) {
  if (masks.empty()) {
    return {};
  }
  const at::Tensor& input = call.input;
  check_tensor("a mask", masks[index], {input.sym_size(0), input.sym_size(1), units}, at::kBool,
               input);
  return masks[index].contiguous();
}

void add_direction(const Call& call, Level& level, int direction) {
  const at::Tensor& input = call.input;
  const std::size_t row = level.row + direction;
  const int stages = level.kind->stages;
  level.reverse[direction] = call.reversed[row] != 0;
  check_operand("weight", call.weights[row * stages],
                {level.gate_rows, level.window * level.features}, input);
  if (level.has_two_stages()) {
    check_operand("weight_hh", call.weights[row * stages + 1],
                  {level.rows_of(1), kCellTaps * level.stages[0].units}, input);
  }
  if (call.bias_terms() == 1 && call.biases[0].dim() == 2 && !call.layout.is_ragged() &&
      !level.kind->rules[0].turns) {
    level.conditions[direction] = call.biases[row];
    check_operand("bias", call.biases[row], {call.layout.rows(input), level.gate_rows}, input);
  } else {
    for (const at::Tensor& bias : call.biases_of(row)) {
      check_operand("bias", bias, {level.gate_rows}, input);
    }
  }
  check_operand("history", call.history(row),
                {level.window - 1, call.layout.sequences(input), level.features}, input);
  for (int stage = 0; stage < stages; ++stage) {
    level.stages[stage].masks[direction] =
        checked_mask(call, call.zoneout_masks, row * stages + stage,
                     level.kind->rules[stage].cells(level.stages[stage].units));
  }
}

}  // namespace

Levels checked_levels(const Call& call) {
  const Kind& kind = kind_named(call.kind);
  const at::Tensor& input = call.input;
  check_counts(call, kind);
  check_probability("gate_scale", call.gate_scale);
  check_probability("dropout", call.dropout);
  check_floating("the products", call.dtype);
  const PerStage<std::int64_t> units = kind.units(call.weights, call.windows[0]);
  std::int64_t features = fixed_size(call.weights[0], 1) / call.windows[0];
  check_sequence("input", input, features);
  call.layout.check(input);
  for (std::size_t stage = 0; stage < call.cells.size(); ++stage) {
    check_tensor("cells", call.cells[stage],
                 {std::ssize(call.reversed), call.layout.sequences(input), units[stage]},
                 at::toOpMathType(call.dtype), input);
  }
  Levels levels(call.windows.size());
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    Level& level = levels[depth];
    level.layout = call.layout;
    level.kind = &kind;
    level.gate_scale = call.gate_scale;
    level.directions = static_cast<int>(call.directions());
    level.row = depth * level.directions;
    level.window = call.windows[depth];
    level.features = features;
    level.gate_rows = fixed_size(call.weights[0], 0);
    level.dtype = call.dtype;
    const at::TensorList weights = call.weights.slice(level.row * kind.stages);
    TORCH_CHECK(kind.units(weights, level.window) == units, "levels must have the same units");
    level.weight_grad_type =
        weights[0].scalar_type() == call.dtype ? call.dtype : at::toOpMathType(call.dtype);
    level.stages[0].units = units[0];
    level.stages[1].units = units[1];
    level.keeps_gates = call.trains() && call.plan[kKeepsGates + depth] != 0;
    if (depth > 0) {
      level.dropout_mask = checked_mask(call, call.dropout_masks, depth - 1, features);
    }
    for (int direction = 0; direction < level.directions; ++direction) {
      add_direction(call, level, direction);
    }
    features = level.directions * level.width();
  }
  return levels;
}

}  // namespace torchqrnn::ops::levels
