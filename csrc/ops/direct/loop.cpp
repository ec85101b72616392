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
  }
  return own;
}

}  // namespace

std::vector<at::Tensor> forward_levels(const Run& run, Tape* tape) {
  const at::ScalarType dtype = product_type(run.input);
  const BelowAutograd guard(run.input);
  const at::Tensor first_cells = dense_as(run.first_cells, at::toOpMathType(dtype));
  std::vector<at::Tensor> results{at::Tensor()};
  for (const at::ScalarType type : {at::toOpMathType(dtype), dtype}) {
    results.push_back(allocate_states(run.layout, run.input, run.layers.size(),
                                      run.layers[0].cell_size().expect_int(), type));
  }
  if (tape != nullptr) {
    *tape = {{}, first_cells, run.dropout, run.returns_inputs, run.input.scalar_type()};
  }
  const at::Tensor cells = results[kLastCells];
  const at::Tensor rounded_cells = run.rounds_cells && cells.scalar_type() != dtype
                                       ? allocate(cells.sizes(), cells, dtype)
                                       : at::Tensor();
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
    features = forward(level,
                       {first_cells, cells, results[kLastOutputs], static_cast<std::int64_t>(row),
                        first_cells, rounded_cells},
                       tape != nullptr);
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
  const at::Tensor last_cell_grads = dense_as(result_grads[kLastCells], cell_type);
  const at::Tensor last_output_grads = dense_as(result_grads[kLastOutputs], first.dtype);
  std::vector<at::Tensor> all(wanted.size());
  all[Slots::kFirstCells] =
      allocate_states(first.layout, input, tape.layers(), first.units(), cell_type);

  at::Tensor grad = result_grads[kOutput];
  if (!grad.defined()) {
    grad = input.new_zeros({}).expand(
        {input.size(0), input.size(1), first.directions * first.units()});
  }
  const auto first_wanted =
      static_cast<std::size_t>(std::ranges::find(wanted, true) - wanted.begin());
  for (std::size_t depth = tape.levels.size(); depth-- > 0;) {
    const Level& level = tape.levels[depth];
    const std::size_t row = depth * directions;
    const bool feeds = row == 0 ? wanted[Slots::kInput] : first_wanted < Slots::weight(row);
    Grads grads{row == 0 && tape.input_type == cell_type ? cell_type : level.dtype};
    backward(level, grad,
             {last_cell_grads, all[Slots::kFirstCells], last_output_grads,
              static_cast<std::int64_t>(row), tape.first_cells},
             wanted_of(wanted, row, directions, feeds), grads);
    for (std::size_t direction = 0; direction < directions; ++direction) {
      all[Slots::weight(row + direction)] = std::move(grads.weights[direction]);
      all[Slots::bias(row + direction)] = std::move(grads.biases[direction]);
      all[Slots::history(row + direction)] = std::move(grads.histories[direction]);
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
  std::vector<at::Tensor> slots{without_padding(first, first.input), tape.first_cells};
  for (const Level& level : tape.levels) {
    for (int direction = 0; direction < level.directions; ++direction) {
      const at::Tensor& bias = level.biases[level.group_of(direction)];
      slots.insert(
          slots.end(),
          {own_weight(level, direction, level.weights[level.group_of(direction)]),
           bias.defined() ? part(bias, 0, level.first_gate(direction), level.gate_rows) : bias,
           without_padding(level, level.histories[direction])});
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
  const at::Tensor& cells = slots[Slots::kFirstCells];
  std::size_t row = 0;
  for (const Level& level : tape.levels) {
    features = drop(features, level.dropout_mask, tape.dropout);
    if (row > 0 && tape.returns_inputs) {
      results.push_back(features);
    }
    Tensors outputs;
    for (int direction = 0; direction < level.directions; ++direction, ++row) {
      const Layer layer{.weight = slots[Slots::weight(row)],
                        .bias = if_defined(slots[Slots::bias(row)]),
                        .window = level.window,
                        .precision = level.precision,
                        .pooling = level.pooling};
      Pooled pooled = run_layer(
          level.layout_of(direction), features, layer,
          cells.defined() ? OptionalTensor(cells[static_cast<std::int64_t>(row)]) : std::nullopt,
          if_defined(slots[Slots::history(row)]), level.masks[direction]);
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
