#include "ops/levels/operands.h"

#include <ATen/OpMathType.h>

#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::ops::levels {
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

std::int64_t padded(const Level& level, std::int64_t count) {
  const auto step = std::max<std::int64_t>(
      level.alignment / static_cast<std::int64_t>(c10::elementSize(level.dtype)), 1);
  return kernels::ceil_div(count, step) * step;
}

/// A group's weight, or a direction's second.
std::array<std::int64_t, 2> weight_shape(const Level& level, int stage) {
  if (stage == 0) {
    return {level.group_size * level.padded_gate_rows, level.window * level.padded_features};
  }
  return {padded(level, level.rows_of(1)), kCellTaps * level.padded_cells};
}

/// Whether its dtype or its sizes alone rule out using it as it is.
bool differs(const Level& level, const at::Tensor& source, at::IntArrayRef shape) {
  return source.scalar_type() != level.dtype || source.sym_numel() != c10::multiply_integers(shape);
}

using Copies = c10::SmallVector<Copy, 8>;

/// Collects a level's copies, so that they are one launch.
class Stager {
 public:
  Stager(const Level& level, Copies& copies) : level_(level), copies_(copies) {}

  /// An input, a history or a first cell.
  void steps(at::Tensor& target, const at::Tensor& source, std::int64_t features, bool copies) {
    if (source.defined() &&
        makes_room(target, source, {source.size(0), source.size(1), features}, copies)) {
      copies_.push_back({source, target});
    }
  }

  /// A group's weight or bias. `source(direction)` lists a direction's, or two that add up.
  template <typename Source>
  void gate_rows(at::Tensor& target, at::IntArrayRef shape, int group, const Source& source) {
    const int first = group * level_.group_size;
    if (!makes_room(target, source(first)[0], shape, source(first).size() > 1)) {
      return;
    }
    const auto some_rows = [&](const at::Tensor& all, std::int64_t row, std::int64_t count) {
      const at::Tensor rows = part(all, 0, row, count);
      return rows.dim() == 1 ? as_one_row(rows) : by_taps(rows, level_.window);
    };
    for (int direction = first; direction < first + level_.group_size; ++direction) {
      for (int stage = 0; stage < (level_.has_gap() ? 2 : 1); ++stage) {
        const std::int64_t rows = level_.has_gap() ? level_.rows_of(stage) : level_.gate_rows;
        const at::TensorList terms = source(direction);
        const std::int64_t row = level_.first_row_of(stage);
        copies_.push_back(
            {some_rows(terms[0], row, rows),
             some_rows(target, level_.first_gate(direction, stage), padded(level_, rows)),
             terms.size() > 1 ? some_rows(terms[1], row, rows) : at::Tensor()});
      }
    }
  }

  void cell_weight(at::Tensor& target, const at::Tensor& source) {
    if (makes_room(target, source, weight_shape(level_, 1))) {
      copies_.push_back({by_taps(source, kCellTaps), by_taps(target, kCellTaps)});
    }
  }

 private:
  /// Unless the target is there already, or can be the source itself.
  bool makes_room(at::Tensor& target, const at::Tensor& source, at::IntArrayRef shape,
                  bool copies = false) const {
    if (target.defined()) {
      return false;
    }
    const bool fits =
        !copies && !differs(level_, source, shape) && is_aligned(source, level_.alignment);
    target = fits ? source : allocate(shape, source, level_.dtype);
    return !fits;
  }

  const Level& level_;
  Copies& copies_;
};

void stage_level(Level& level, const Call& call, const at::Tensor& input, Copies& copies) {
  Stager stager(level, copies);
  const bool keeps_input = call.trains() && call.plan[kKeepsInput] != 0;
  stager.steps(level.input, input, level.padded_features, keeps_input && level.row == 0);
  for (int group = 0; group < level.groups(); ++group) {
    const std::array<std::int64_t, 2> shape = weight_shape(level, 0);
    stager.gate_rows(level.weights[group], shape, group, [&](int direction) {
      return call.weights.slice((level.row + direction) * level.kind->stages, 1);
    });
    if (!call.biases.empty() && !level.conditions[0].defined() && !level.is_one_launch()) {
      stager.gate_rows(level.biases[group], shape[0], group,
                       [&](int direction) { return call.biases_of(level.row + direction); });
    }
  }
  for (int direction = 0; direction < level.directions; ++direction) {
    const std::size_t row = level.row + direction;
    if (level.kind->rules[0].turns || level.is_one_launch()) {
      std::ranges::transform(
          call.biases_of(row), level.bias_terms[direction].begin(),
          [&](const at::Tensor& term) { return dense_as(term, mixed_type(term, level)); });
    }
    stager.steps(level.histories[direction], call.history(row), level.padded_features, keeps_input);
    if (level.has_two_stages()) {
      stager.cell_weight(level.cells[direction].weight, call.weights[2 * row + 1]);
    }
    if (level.has_two_stages() && !call.cells.empty()) {
      stager.steps(level.cells[direction].first, part(call.cells[0], 0, row, 1), level.padded_cells,
                   call.trains());
    }
  }
}

void visit_parameters_and_gates(const Call& call, Level& level, VisitKept visit) {
  const at::Tensor& input = call.input;
  const auto visit_copy = [&](at::Tensor& operand, const at::Tensor& source,
                              at::IntArrayRef shape) {
    if (differs(level, source, shape)) {
      visit(operand, c10::fromIntArrayRefSlow(shape), level.dtype);
    }
  };
  for (int group = 0; group < level.groups(); ++group) {
    const std::size_t row = level.row + group * level.group_size;
    const std::array<std::int64_t, 2> shape = weight_shape(level, 0);
    visit_copy(level.weights[group], call.weights[row * level.kind->stages], shape);
    // The small path makes no copy of a bias, and the others make a sum of two in each pass.
    if (call.bias_terms() == 1 && !level.conditions[0].defined() && !level.kind->rules[0].turns) {
      visit_copy(level.biases[group], call.biases[row], shape[0]);
    }
    if (level.keeps_gates) {
      visit(level.gates[group], {input.sym_size(0) * input.sym_size(1), shape[0]}, level.dtype);
    }
  }
  for (int direction = 0; level.has_two_stages() && direction < level.directions; ++direction) {
    Cells& cells = level.cells[direction];
    visit_copy(cells.weight, call.weights[2 * (level.row + direction) + 1], weight_shape(level, 1));
    visit(cells.steps, {input.sym_size(0), input.sym_size(1), level.padded_cells}, level.dtype);
    if (!call.cells.empty()) {
      visit(cells.first, {1, call.layout.sequences(input), level.padded_cells}, level.dtype);
    }
  }
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    visit(level.stages[stage].checkpoints, count_checkpoints(level, stage, input),
          at::toOpMathType(level.dtype));
  }
}

}  // namespace

void pad_sizes(Level& level, std::int64_t alignment, bool training) {
  level.alignment = level.path == Path::Step ? 1 : alignment;
  level.padded_features = padded(level, level.features);
  level.padded_cells = padded(level, level.stages[0].units);
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    level.stages[stage].first_gate = level.padded_gate_rows;
    level.padded_gate_rows += padded(level, level.rows_of(stage));
  }
  const bool has_products = training || level.path == Path::Portable;
  level.group_size = has_products && level.window == 1 && alignment > 1 ? level.directions : 1;
}

void stage_operands(std::span<Level> levels, const Call& call, const at::Tensor& input) {
  Copies copies;
  for (Level& level : levels) {
    stage_level(level, call, &level == levels.data() ? input : at::Tensor(), copies);
  }
  if (!copies.empty()) {
    backend_of(input).copy(copies);
  }
}

void visit_kept(const Call& call, Levels& levels, VisitKept visit) {
  const at::Tensor& input = call.input;
  const auto visit_input = [&](Level& level) {
    visit(level.input, {input.sym_size(0), input.sym_size(1), level.padded_features}, level.dtype);
  };
  std::for_each(levels.begin() + 1, levels.end(), visit_input);
  if (call.plan[kKeepsInput] != 0) {
    visit_input(levels[0]);
    for (std::size_t row = 0; !call.histories.empty() && row < call.reversed.size(); ++row) {
      if (Level& level = levels[row / call.directions()]; level.window > 1) {
        visit(level.histories[row - level.row],
              {level.window - 1, call.layout.sequences(input), level.padded_features}, level.dtype);
      }
    }
  }
  for (Level& level : levels) {
    visit_parameters_and_gates(call, level, visit);
  }
}

at::Tensor allocate_output(const Level& level) {
  const at::Tensor& input = level.input;
  return allocate({input.size(0), input.size(1), level.directions * level.width()}, input);
}

at::Tensor allocate_cells(Level& level, int direction) {
  const std::int64_t units = level.stages[0].units;
  const at::Tensor matrix = allocate({level.rows(), level.padded_cells}, level.input);
  if (units < level.padded_cells) {
    backend_of(matrix).clear(part(matrix, 1, units, level.padded_cells - units));
  }
  level.cells[direction].steps = steps_of(matrix, level.input);
  return part(level.cells[direction].steps, 2, 0, units);
}

at::Tensor without_padding(const Level& level, const at::Tensor& steps) {
  return steps.defined() ? part(steps, 2, 0, level.features) : steps;
}

at::Tensor own_weight(const Level& level, int direction, const at::Tensor& of_group) {
  const auto rows_of = [&](int stage, std::int64_t count) {
    return part(of_group, 0, level.first_gate(direction, stage), count);
  };
  if (level.padded_features == level.features && !level.has_gap()) {
    return rows_of(0, level.gate_rows);
  }
  at::Tensor weight = allocate({level.gate_rows, level.window * level.features}, of_group);
  Copies copies;
  for (int stage = 0; stage < (level.has_gap() ? 2 : 1); ++stage) {
    const std::int64_t rows = level.has_gap() ? level.rows_of(stage) : level.gate_rows;
    copies.push_back({without_padding(level, by_taps(rows_of(stage, rows), level.window)),
                      by_taps(part(weight, 0, level.first_row_of(stage), rows), level.window)});
  }
  backend_of(weight).copy(copies);
  return weight;
}

at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous()
                          : tensor;
}

at::ScalarType mixed_type(const at::Tensor& parameter, const Level& level) {
  return parameter.scalar_type() == level.dtype ? level.dtype : at::toOpMathType(level.dtype);
}

kernels::Mixed mixed(const at::Tensor& tensor) {
  return {address(tensor), tensor.defined() && tensor.scalar_type() == at::kFloat ? 1 : 0};
}

void describe_bias_terms(kernels::Mixed (&terms)[2], const Level& level, int direction) {
  std::ranges::transform(level.bias_terms[direction], terms, mixed);
}

at::Tensor aligned_again(const at::Tensor& operand) {
  return is_aligned(operand, backend_of(operand).alignment)
             ? operand
             : operand.clone(at::MemoryFormat::Contiguous);
}

}  // namespace torchqrnn::ops::levels
