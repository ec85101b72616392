#include "ops/direct/loop.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/native_dropout_backward.h>
#include <c10/core/DeviceGuard.h>

#include "ops/direct/operands.h"

namespace torchqrnn::ops::direct {
namespace {

struct BelowAutograd {
  explicit BelowAutograd(const at::Tensor& input) : device(input.device()) {}

  c10::DeviceGuard device;
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset};
};

at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous()
                          : tensor;
}

at::Tensor allocate_states(const SequenceLayout& layout, const at::Tensor& input,
                           std::size_t layers, std::int64_t units, at::ScalarType dtype) {
  return allocate({static_cast<std::int64_t>(layers), layout.sequences(input).expect_int(), units},
                  input, dtype);
}

at::Tensor drop(const at::Tensor& tensor, const at::Tensor& mask, double dropout) {
  return mask.defined()
             ? at::native_dropout_backward(tensor, mask, dropout < 1 ? 1 / (1 - dropout) : 0)
             : tensor;
}

/// `feeds` says whether anything before the level wants a gradient.
Wanted wanted_of(const std::vector<bool>& wanted, std::size_t first_row, std::size_t directions,
                 bool feeds) {
  Wanted own{.input = feeds};
  for (std::size_t row = first_row; row < first_row + directions; ++row) {
    own.input = own.input || wanted[Slots::history(row)];
    own.weights = own.weights || wanted[Slots::weight(row)];
    own.biases = own.biases || wanted[Slots::bias(row)];
    own.cell_weights = own.cell_weights || wanted[Slots::cell_weight(row)];
  }
  return own;
}

void attach(const Relay* relay, StageStates& all) {
  for (States& states : all) {
    if (relay != nullptr && states.leaving.defined()) {
      states.relay = relay;
      states.entering = states.entering.defined()
                            ? states.entering.clone()
                            : states.leaving.new_zeros(states.leaving.sizes());
    }
  }
}

/// A second stage's last cell is the last output, so its own copy of that is not used. Nor is the
/// first stage's last output.
StageStates forward_states(const Run& run, at::ScalarType dtype) {
  const Layer& layer = run.layers[0];
  const at::ScalarType cell_type = at::toOpMathType(dtype);
  const auto make = [&](const at::Tensor& given, const c10::SymInt& units) -> States {
    const auto room = [&](at::ScalarType type) {
      return allocate_states(run.layout, run.input, run.layers.size(), units.expect_int(), type);
    };
    const at::Tensor first = dense_as(given, cell_type);
    return {first, room(cell_type), room(dtype), first};
  };
  StageStates states{
      make(run.first_cells, layer.cell_size()),
      layer.has_two_stages() ? make(run.first_outputs, layer.output_size()) : States()};
  if (run.rounds_cells && cell_type != dtype) {
    states[0].rounded_cells = allocate(states[0].leaving.sizes(), run.input, dtype);
  }
  attach(run.relay, states);
  return states;
}

StageStates backward_states(const Tape& tape, at::TensorList result_grads) {
  const Level& level = tape.levels[0];
  const at::ScalarType cell_type = at::toOpMathType(level.dtype);
  StageStates states{States{.entering = dense_as(result_grads[kLastCells], cell_type),
                            .first_cells = tape.first_cells},
                     States{.first_cells = tape.first_outputs}};
  for (int stage = 0; stage < level.stage_count; ++stage) {
    states[stage].leaving = allocate_states(level.layout, level.input, tape.layers(),
                                            level.stages[stage].units, cell_type);
  }
  states[level.stage_count - 1].last_outputs = dense_as(result_grads[kLastOutputs], level.dtype);
  attach(tape.relay, states);
  return states;
}

void move_to_slots(Grads& grads, std::size_t direction, std::size_t row,
                   const std::vector<bool>& wanted, std::vector<at::Tensor>& all) {
  all[Slots::weight(row)] = std::move(grads.weights[direction]);
  all[Slots::bias(row)] = std::move(grads.biases[direction]);
  all[Slots::history(row)] = std::move(grads.histories[direction]);
  all[Slots::cell_weight(row)] = std::move(grads.cell_weights[direction]);
  if (wanted[Slots::kFirstCells] && grads.first_cells[direction].defined()) {
    part(all[Slots::kFirstCells], 0, static_cast<std::int64_t>(row), 1)
        .add_(grads.first_cells[direction]);
  }
}

}  // namespace

std::vector<at::Tensor> forward_levels(const Run& run, Tape* tape) {
  const at::ScalarType dtype = product_type(run.input);
  const BelowAutograd guard(run.input);
  StageStates states = forward_states(run, dtype);
  const at::Tensor& cells = states[0].leaving;
  const at::Tensor& rounded_cells = states[0].rounded_cells;
  std::vector<at::Tensor> results{at::Tensor(), cells,
                                  states[run.layers[0].has_two_stages() ? 1 : 0].last_outputs};
  if (tape != nullptr) {
    *tape = {{},          states[0].first_cells, states[1].first_cells,
             run.dropout, run.returns_inputs,    run.input.scalar_type(),
             run.relay};
  }
  bool all_fused = true;
  at::Tensor features = run.input;
  for (std::size_t row = 0; row < run.layers.size(); row += run.directions) {
    at::Tensor dropout_mask;
    if (row > 0 && run.dropout > 0) {
      std::tie(features, dropout_mask) = at::native_dropout(features, run.dropout, true);
    }
    if (row > 0 && run.returns_inputs) {
      results.push_back(features);
    }
    Level level = prepare_level(run, row, std::exchange(features, {}), dtype, tape != nullptr);
    states[0].row = states[1].row = static_cast<std::int64_t>(row);
    features = forward(level, states, tape != nullptr);
    all_fused = all_fused && level.path == Path::Fused;
    if (tape != nullptr) {
      level.dropout_mask = std::move(dropout_mask);
      tape->levels.push_back(std::move(level));
    }
  }
  results[kOutput] = std::move(features);
  if (rounded_cells.defined()) {
    if (!all_fused) {
      backend_of(cells)->copy(Copy{cells, rounded_cells});
    }
    results[kLastCells] = rounded_cells;
  }
  return results;
}

std::vector<at::Tensor> backward_levels(const Tape& tape, at::TensorList result_grads,
                                        const std::vector<bool>& wanted) {
  const Level& first = tape.levels[0];
  const at::Tensor& input = first.input;
  const BelowAutograd guard(input);
  const auto directions = static_cast<std::size_t>(first.directions);
  const at::ScalarType cell_type = at::toOpMathType(first.dtype);
  StageStates states = backward_states(tape, result_grads);
  std::vector<at::Tensor> all(wanted.size());
  all[Slots::kFirstCells] = states[0].leaving;
  all[Slots::kFirstOutputs] = states[1].leaving;

  at::Tensor grad = result_grads[kOutput];
  if (!grad.defined()) {
    grad = input.new_zeros({}).expand(
        {input.size(0), input.size(1), first.directions * first.output_units()});
  }
  const auto first_wanted =
      static_cast<std::size_t>(std::ranges::find(wanted, true) - wanted.begin());
  for (std::size_t depth = tape.levels.size(); depth-- > 0;) {
    const Level& level = tape.levels[depth];
    const std::size_t row = depth * directions;
    const bool feeds = row == 0 ? wanted[Slots::kInput] : first_wanted < Slots::weight(row);
    Grads grads{row == 0 && tape.input_type == cell_type ? cell_type : level.dtype};
    states[0].row = states[1].row = static_cast<std::int64_t>(row);
    backward(level, grad, states, wanted_of(wanted, row, directions, feeds), grads);
    for (std::size_t direction = 0; direction < directions; ++direction) {
      move_to_slots(grads, direction, row + direction, wanted, all);
    }
    if (!feeds) {
      return all;
    }
    if (row > 0 && tape.returns_inputs && result_grads[kLaterInputs + depth - 1].defined()) {
      grads.input.add_(result_grads[kLaterInputs + depth - 1]);
    }
    grad = drop(grads.input, level.dropout_mask, tape.dropout);
  }
  all[Slots::kInput] = std::move(grad);
  return all;
}

std::vector<at::Tensor> slots_of(const Tape& tape) {
  const Level& first = tape.levels[0];
  const BelowAutograd guard(first.input);
  std::vector<at::Tensor> slots{without_padding(first, first.input), tape.first_cells,
                                tape.first_outputs};
  for (const Level& level : tape.levels) {
    for (int direction = 0; direction < level.directions; ++direction) {
      const at::Tensor& bias = level.biases[level.group_of(direction)];
      slots.insert(slots.end(),
                   {own_weight(level, direction, level.weights[level.group_of(direction)]),
                    bias.defined() ? own_rows(level, direction, bias) : bias,
                    without_padding(level, level.histories[direction]),
                    level.has_two_stages()
                        ? own_weight(level.over_cells(direction), 0, level.cells[direction].weight)
                        : at::Tensor()});
    }
  }
  for (at::Tensor& slot : slots) {
    slot = slot.defined() ? slot.variable_data() : slot;
  }
  return slots;
}

std::vector<at::Tensor> replay_levels(const Tape& tape, at::TensorList slots) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> results(kLaterInputs);
  Tensors last_cells;
  Tensors last_outputs;
  at::Tensor features = slots[Slots::kInput];
  std::size_t row = 0;
  const auto own_state = [&](std::size_t slot) -> OptionalTensor {
    return slots[slot].defined()
               ? OptionalTensor(slots[slot].narrow(0, static_cast<std::int64_t>(row), 1))
               : std::nullopt;
  };
  for (const Level& level : tape.levels) {
    features = drop(features, level.dropout_mask, tape.dropout);
    if (row > 0 && tape.returns_inputs) {
      results.push_back(features);
    }
    Tensors outputs;
    for (int direction = 0; direction < level.directions; ++direction, ++row) {
      const Layer layer{.weight = slots[Slots::weight(row)],
                        .bias = if_defined(slots[Slots::bias(row)]),
                        .cell_weight = if_defined(slots[Slots::cell_weight(row)]),
                        .window = level.window,
                        .precision = level.precision,
                        .pooling = level.pooling};
      Pooled pooled =
          run_layer(level.layout_of(direction), features, layer,
                    {own_state(Slots::kFirstCells), if_defined(slots[Slots::history(row)]),
                     own_state(Slots::kFirstOutputs)},
                    {level.stages[0].masks[direction], level.stages[1].masks[direction]});
      outputs.push_back(std::move(pooled.output));
      last_cells.push_back(std::move(pooled.last_cell));
      last_outputs.push_back(std::move(pooled.last_output));
    }
    features = at::cat(at::TensorList(outputs), 2);
  }
  results[kOutput] = features;
  results[kLastCells] = at::cat(at::TensorList(last_cells));
  results[kLastOutputs] = at::cat(at::TensorList(last_outputs));
  return results;
}

}  // namespace torchqrnn::ops::direct
