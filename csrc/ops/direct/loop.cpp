#include "ops/direct/loop.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/native_dropout_backward.h>
#include <c10/core/DeviceGuard.h>

namespace torchqrnn::ops::direct {
namespace {

struct BelowAutograd {
  explicit BelowAutograd(const at::Tensor& input) : device(input.device()) {}

  c10::DeviceGuard device;
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous() : tensor;
}

at::Tensor allocate_states(const Run& run, at::ScalarType dtype) {
  return at::empty_symint({std::ssize(run.layers), run.layout.sequences(run.input), run.layers[0].cell_size()}, run.input.options().dtype(dtype));
}

at::Tensor drop(const at::Tensor& tensor, const at::Tensor& mask, double dropout) {
  return mask.defined() ? at::native_dropout_backward(tensor, mask, dropout < 1 ? 1 / (1 - dropout) : 0) : tensor;
}

/// `feeds` says whether anything before the level wants a gradient.
Wanted wanted_of(const std::vector<bool>& wanted, std::size_t first_row, std::size_t directions, bool feeds) {
  Wanted own{.input = feeds};
  for (std::size_t row = first_row; row < first_row + directions; ++row) {
    own.input = own.input || wanted[Slots::history(row)];
    own.weights = own.weights || wanted[Slots::weight(row)];
    own.biases = own.biases || wanted[Slots::bias(row)];
  }
  return own;
}

}  // namespace

Level level_of(const Run& run, std::size_t first_row, at::ScalarType dtype) {
  Level level{run.layout, run.layers.slice(first_row, run.directions), dtype};
  std::copy_n(run.histories.begin() + first_row, run.directions, level.histories.begin());
  return level;
}

std::vector<at::Tensor> forward_levels(const Run& run, at::ScalarType dtype, std::vector<Record>* records) {
  const BelowAutograd guard(run.input);
  const at::Tensor first_cells = dense_as(run.first_cells, at::toOpMathType(dtype));
  std::vector<at::Tensor> results{at::Tensor(), allocate_states(run, at::toOpMathType(dtype)), allocate_states(run, dtype)};
  at::Tensor features = run.input;
  for (std::size_t row = 0; row < run.layers.size(); row += run.directions) {
    Record record{level_of(run, row, dtype)};
    Level& level = record.level;
    if (row > 0 && run.dropout > 0) {
      std::tie(features, record.dropout_mask) = at::native_dropout(features, run.dropout, true);
    }
    if (row > 0 && run.returns_inputs) {
      results.push_back(features);
    }
    for (int direction = 0; direction < level.directions(); ++direction) {
      level.masks[direction] = level.layers[direction].pooling.draw_mask(features, level.units());
    }
    features = forward(level, features, {first_cells, results[kLastCells], results[kLastOutputs], static_cast<std::int64_t>(row)},
                       records != nullptr ? &record.kept : nullptr);
    if (records != nullptr) {
      records->push_back(std::move(record));
    }
  }
  results[kOutput] = std::move(features);
  return results;
}

std::vector<at::Tensor> backward_levels(const Run& run, std::vector<Record> records, at::TensorList result_grads, const std::vector<bool>& wanted) {
  const BelowAutograd guard(run.input);
  const at::ScalarType dtype = records[0].level.dtype;
  const at::ScalarType cell_type = at::toOpMathType(dtype);
  const at::Tensor first_cells = dense_as(run.first_cells, cell_type);
  const at::Tensor last_cell_grads = dense_as(result_grads[kLastCells], cell_type);
  const at::Tensor last_output_grads = dense_as(result_grads[kLastOutputs], dtype);
  std::vector<at::Tensor> all(wanted.size());
  all[Slots::kFirstCells] = allocate_states(run, cell_type);

  at::Tensor grad = result_grads[kOutput];
  if (!grad.defined()) {
    grad = at::empty({}, run.input.options().dtype(dtype)).zero_().expand({run.input.size(0), run.input.size(1), records[0].level.directions() * records[0].level.units()});
  }
  const auto first_wanted = static_cast<std::size_t>(std::ranges::find(wanted, true) - wanted.begin());
  for (std::size_t depth = records.size(); depth-- > 0;) {
    const Record record = std::move(records[depth]);
    const std::size_t row = depth * run.directions;
    const bool feeds = row == 0 ? wanted[Slots::kInput] : first_wanted < Slots::weight(row);
    Grads grads{row == 0 && run.input.scalar_type() == cell_type ? cell_type : dtype};
    backward(record.level, record.kept, grad,
             {last_cell_grads, all[Slots::kFirstCells], last_output_grads, static_cast<std::int64_t>(row), first_cells},
             wanted_of(wanted, row, run.directions, feeds), grads);
    for (std::size_t direction = 0; direction < run.directions; ++direction) {
      all[Slots::weight(row + direction)] = std::move(grads.weights[direction]);
      all[Slots::bias(row + direction)] = std::move(grads.biases[direction]);
      all[Slots::history(row + direction)] = std::move(grads.histories[direction]);
    }
    if (!feeds) {
      return all;
    }
    if (row > 0 && run.returns_inputs && result_grads[kLaterInputs + depth - 1].defined()) {
      grads.input.add_(result_grads[kLaterInputs + depth - 1]);
    }
    grad = drop(grads.input, record.dropout_mask, run.dropout);
  }
  all[Slots::kInput] = std::move(grad);
  return all;
}

std::vector<at::Tensor> replay_levels(const Run& run, const std::vector<Record>& records) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = records[0].level.dtype;
  std::vector<at::Tensor> results(kLaterInputs);
  Tensors last_cells;
  Tensors last_outputs;
  at::Tensor features = run.input.to(dtype);
  std::int64_t row = 0;
  for (const Record& record : records) {
    features = drop(features, record.dropout_mask, run.dropout);
    if (row > 0 && run.returns_inputs) {
      results.push_back(features);
    }
    Tensors outputs;
    for (int direction = 0; direction < record.level.directions(); ++direction, ++row) {
      Layer layer = run.layers[row];
      layer.weight = layer.weight.to(dtype);
      layer.bias = cast_if_given(layer.bias, dtype);
      Pooled pooled = run_layer(record.level.layout_of(direction), features, layer,
                                run.first_cells.defined() ? OptionalTensor(run.first_cells.narrow(0, row, 1)) : std::nullopt,
                                if_defined(run.histories[row]), record.level.masks[direction]);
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
