#include "ops/direct/operands.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>

#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::ops::direct {
namespace {

bool is_aligned(const at::Tensor& tensor, std::int64_t bytes) {
  return tensor.is_contiguous() &&
         kernels::cuda::is_aligned(address(tensor), static_cast<int>(bytes));
}

/// A matrix as (rows, taps, features).
at::Tensor by_taps(const at::Tensor& matrix, std::int64_t window) {
  const std::int64_t features = matrix.size(1) / window;
  return restrided(matrix, {matrix.size(0), window, features},
                   {matrix.stride(0), features * matrix.stride(1), matrix.stride(1)});
}

at::Tensor as_one_row(const at::Tensor& vector) {
  return restrided(vector, {1, 1, vector.size(0)}, {0, 0, vector.stride(0)});
}

/// Collects a level's copies, so that they are one launch.
class Stager {
 public:
  Stager(Level& level, const Backend& backend, bool training)
      : level_(level),
        backend_(backend),
        training_(training),
        alignment_(level.path == Path::Step ? 1 : backend.alignment) {
    level.padded_features = padded(level.features);
    level.padded_cells = padded(level.stages[0].units);
    for (int stage = 0; stage < level.stage_count; ++stage) {
      level.stages[stage].first_gate = level.padded_gate_rows;
      level.padded_gate_rows += padded(level.rows_of(stage));
    }
    const bool has_products = training || level.path == Path::Portable;
    level.group_size = has_products && level.window == 1 && alignment_ > 1 ? level.directions : 1;
  }

  /// An input or a history. Backward needs a copy of one that the caller `may_change`.
  at::Tensor steps(const at::Tensor& source, bool may_change) {
    return steps(source, level_.padded_features, may_change);
  }

  at::Tensor steps(const at::Tensor& source, std::int64_t features, bool may_change) {
    if (!source.defined() ||
        (fits(source, source.size(0) * source.size(1) * features) && !(training_ && may_change))) {
      return source;
    }
    return copies_
        .emplace_back(Copy{source, room({source.size(0), source.size(1), features}, source)})
        .target;
  }

  void parameters(const Layer& layer, int direction) {
    const int group = level_.group_of(direction);
    const std::int64_t rows = level_.group_size * level_.padded_gate_rows;
    gate_rows(layer.weight, level_.weights[group], {rows, level_.window * level_.padded_features},
              direction);
    if (is_given(layer.bias)) {
      gate_rows(*layer.bias, level_.biases[group], {rows}, direction);
    }
  }

  at::Tensor cell_weight(const at::Tensor& source) {
    const std::int64_t rows = padded(level_.rows_of(1));
    const std::int64_t depth = kCellTaps * level_.padded_cells;
    if (fits(source, rows * depth)) {
      return source;
    }
    at::Tensor target = room({rows, depth}, source);
    copies_.push_back({by_taps(source, kCellTaps), by_taps(target, kCellTaps)});
    return target;
  }

  void copy() const {
    if (!copies_.empty()) {
      backend_.copy(copies_);
    }
  }

 private:
  /// Puts a weight or a bias into its group's, which has these sizes.
  void gate_rows(const at::Tensor& source, at::Tensor& target, at::IntArrayRef sizes,
                 int direction) {
    if (level_.group_size == 1 && fits(source, c10::multiply_integers(sizes))) {
      target = source;
      return;
    }
    target = target.defined() ? target : room(sizes, source);
    const auto some_rows = [&](const at::Tensor& all, std::int64_t first, std::int64_t count) {
      const at::Tensor rows = part(all, 0, first, count);
      return rows.dim() == 1 ? as_one_row(rows) : by_taps(rows, level_.window);
    };
    // A copy must start aligned, which a second stage is sure to do only after a gap.
    const int parts = level_.has_gap() ? 2 : 1;
    for (int stage = 0; stage < parts; ++stage) {
      const std::int64_t rows = level_.has_gap() ? level_.rows_of(stage) : level_.gate_rows;
      copies_.push_back({some_rows(source, level_.first_row_of(stage), rows),
                         some_rows(target, level_.first_gate(direction, stage), padded(rows))});
    }
  }

  std::int64_t padded(std::int64_t count) const {
    const auto step = std::max<std::int64_t>(
        alignment_ / static_cast<std::int64_t>(c10::elementSize(level_.dtype)), 1);
    return kernels::ceil_div(count, step) * step;
  }

  bool fits(const at::Tensor& tensor, std::int64_t elements) const {
    return tensor.scalar_type() == level_.dtype && tensor.numel() == elements &&
           is_aligned(tensor, alignment_) && !(training_ && tensor.is_inference());
  }

  at::Tensor room(at::IntArrayRef sizes, const at::Tensor& like) const {
    return allocate(sizes, like, level_.dtype);
  }

  Level& level_;
  const Backend& backend_;
  bool training_;
  std::int64_t alignment_;
  c10::SmallVector<Copy, 7> copies_;
};

}  // namespace

Level prepare_level(const Run& run, std::size_t first_row, const at::Tensor& input,
                    at::ScalarType dtype, bool training) {
  const Layer& first = run.layers[first_row];
  Level level{
      .layout = run.layout,
      .pooling = first.pooling,
      .precision = first.precision,
      .directions = static_cast<int>(run.directions),
      .window = first.window,
      .features = input.size(2),
      .gate_rows = first.weight.size(0),
      .dtype = dtype,
      .weight_grad_type = first.weight.scalar_type() == dtype ? dtype : at::toOpMathType(dtype),
      .stage_count = first.has_two_stages() ? 2 : 1};
  level.stages[0].units = first.cell_size().expect_int();
  level.stages[1].units = first.has_two_stages() ? first.output_size().expect_int() : 0;
  for (int direction = 0; direction < level.directions; ++direction) {
    level.reverse[direction] = run.layers[first_row + direction].reverse;
    for (int stage = 0; stage < level.stage_count; ++stage) {
      level.stages[stage].masks[direction] =
          level.pooling.draw_mask(input, level.stages[stage].units);
    }
  }
  const Backend& backend = *backend_of(input);
  backend.plan(level, input, training);
  // A relay reads the gates, which the other paths never store.
  level.path = run.relay != nullptr ? Path::Portable : level.path;

  Stager stager(level, backend, training);
  // The operators keep a window, or no input at all, so a program may overwrite it in these cases.
  level.input =
      stager.steps(input, first_row == 0 && (level.window > 1 || level.layout.has_padding() ||
                                             !first.weight.requires_grad()));
  for (int direction = 0; direction < level.directions; ++direction) {
    const std::size_t row = first_row + direction;
    level.histories[direction] = stager.steps(run.histories[row], /*may_change=*/true);
    stager.parameters(run.layers[row], direction);
    if (level.has_two_stages()) {
      level.cells[direction].weight = stager.cell_weight(*run.layers[row].cell_weight);
    }
    if (level.has_two_stages() && run.first_cells.defined()) {
      level.cells[direction].first =
          stager.steps(part(run.first_cells, 0, static_cast<std::int64_t>(row), 1),
                       level.padded_cells, /*may_change=*/true);
    }
  }
  stager.copy();
  return level;
}

at::Tensor allocate_output(const Level& level) {
  const at::Tensor& input = level.input;
  return allocate({input.size(0), input.size(1), level.directions * level.output_units()}, input);
}

at::Tensor allocate_cells(Level& level, int direction) {
  const std::int64_t units = level.stages[0].units;
  const at::Tensor matrix = allocate({level.rows(), level.padded_cells}, level.input);
  if (units < level.padded_cells) {
    backend_of(matrix)->clear(part(matrix, 1, units, level.padded_cells - units));
  }
  level.cells[direction].steps = steps_of(matrix, level.input);
  return part(level.cells[direction].steps, 2, 0, units);
}

at::Tensor without_padding(const Level& level, const at::Tensor& steps) {
  return steps.defined() ? part(steps, 2, 0, level.features) : steps;
}

at::Tensor own_rows(const Level& level, int direction, const at::Tensor& of_group) {
  if (!level.has_gap()) {
    return part(of_group, 0, level.first_gate(direction), level.gate_rows);
  }
  return at::cat({part(of_group, 0, level.first_gate(direction, 0), level.rows_of(0)),
                  part(of_group, 0, level.first_gate(direction, 1), level.rows_of(1))});
}

at::Tensor own_weight(const Level& level, int direction, const at::Tensor& of_group) {
  at::Tensor rows = own_rows(level, direction, of_group);
  if (level.padded_features == level.features) {
    return rows;
  }
  at::Tensor weight = allocate({level.gate_rows, level.window * level.features}, rows);
  backend_of(rows)->copy(
      Copy{without_padding(level, by_taps(rows, level.window)), by_taps(weight, level.window)});
  return weight;
}

at::Tensor aligned_again(const at::Tensor& operand) {
  return !operand.defined() || is_aligned(operand, backend_of(operand)->alignment)
             ? operand
             : operand.clone(at::MemoryFormat::Contiguous);
}

}  // namespace torchqrnn::ops::direct
