// Makes a level's operands from the caller's tensors, and says which are saved for backward.
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

using Copies = c10::SmallVector<Copy, 8>;

/// Views a weight as (rows, taps, features), and a bias as (1, 1, rows), for a `Copy`.
at::Tensor by_taps(const at::Tensor& parameter, std::int64_t window) {
  if (parameter.dim() == 1) {
    return strided_view(parameter, {1, 1, parameter.size(0)}, {0, 0, parameter.stride(0)});
  }
  const std::int64_t features = parameter.size(1) / window;
  return strided_view(parameter, {parameter.size(0), window, features},
                      {parameter.stride(0), features * parameter.stride(1), parameter.stride(1)});
}

/// Rows that lie together both in the caller's parameter and in the padded operand.
struct RowBlock {
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_padded_row;
  std::int64_t padded_rows;
};

/// A direction's first weight is one block, unless padding lies between its two stages.
c10::SmallVector<RowBlock, 2> row_blocks(const Level& level, int direction) {
  const std::int64_t start = level.first_gate(direction);
  const std::int64_t offset = level.stage_offsets[1];
  if (!level.has_two_stages() || offset == level.rows_of(0)) {
    return {{0, level.gate_rows(), start, level.padded_gate_rows}};
  }
  return {{0, level.rows_of(0), start, offset},
          {level.rows_of(0), level.rows_of(1), start + offset, level.padded_gate_rows - offset}};
}

/// Returns the padded shape of a group's first weight, or of a direction's second.
std::array<std::int64_t, 2> weight_shape(const Level& level, int stage) {
  if (stage == 0) {
    return {level.group_gate_rows(), level.window * level.padded_features};
  }
  return {level.padded_gate_rows - level.stage_offsets[1], kCellTaps * level.padded_cells};
}

/// True if the source's dtype or sizes rule out using it as it is. Unlike its address and strides,
/// those are known when a graph is traced.
bool must_copy(const Level& level, const at::Tensor& source, at::IntArrayRef shape) {
  return source.scalar_type() != level.dtype || source.sym_numel() != c10::multiply_integers(shape);
}

/// Makes the operands of one level. It only lists the copies, so that they can be one launch.
struct OperandMaker {
  const Level& level;
  Copies& copies;

  /// Leaves a target alone if it is there already, and makes it the source itself if that fits.
  /// Otherwise it allocates the target, and returns true.
  bool allocates(at::Tensor& target, const at::Tensor& source, at::IntArrayRef shape,
                 bool always = false) const {
    if (target.defined()) {
      return false;
    }
    const bool fits = !always && !must_copy(level, source, shape) && source.is_contiguous() &&
                      kernels::cuda::is_aligned(address(source), static_cast<int>(level.alignment));
    target = fits ? source : allocate(shape, source, level.dtype);
    return !fits;
  }

  /// Makes an input, a history or a first cell. The source may be undefined.
  void steps(at::Tensor& target, const at::Tensor& source, std::int64_t features,
             bool always) const {
    if (source.defined() &&
        allocates(target, source, {source.size(0), source.size(1), features}, always)) {
      copies.push_back({source, target});
    }
  }

  /// Makes a group's weight or bias. `terms_of(layer)` lists a layer's, or two that add up.
  template <typename TermsOf>
  void gate_rows(at::Tensor& target, at::IntArrayRef shape, int group,
                 const TermsOf& terms_of) const {
    const int first = group * level.group_size;
    const at::TensorList first_terms = terms_of(level.layer(first));
    if (!allocates(target, first_terms[0], shape, first_terms.size() > 1)) {
      return;
    }
    const auto some_rows = [&](const at::Tensor& all, std::int64_t row, std::int64_t count) {
      return by_taps(subview(all, 0, row, count), level.window);
    };
    for (int direction = first; direction < first + level.group_size; ++direction) {
      const at::TensorList terms = terms_of(level.layer(direction));
      for (const RowBlock& block : row_blocks(level, direction)) {
        copies.push_back(
            {some_rows(terms[0], block.first_row, block.rows),
             some_rows(target, block.first_padded_row, block.padded_rows),
             terms.size() > 1 ? some_rows(terms[1], block.first_row, block.rows) : at::Tensor()});
      }
    }
  }

  void all(const Call& call, const at::Tensor& input, Operands& operands,
           Activations& activations) const {
    const int stages = level.kind->stages;
    const bool saves_input = call.trains() && call.plan[kSavesInput] != 0;
    steps(operands.input, input, level.padded_features, saves_input && level.first_layer == 0);
    for (int direction = 0; !call.quantized.empty() && direction < level.directions; ++direction) {
      for (int stage = 0; stage < stages; ++stage) {
        const QuantizedLinear& linear = call.quantized[level.layer(direction) * stages + stage];
        (stage == 0 ? operands.weights : operands.cell_weights)[direction] =
            linear.weight.contiguous();
        operands.coefficients[stage][direction] = linear.coefficients.contiguous();
      }
    }
    for (int group = 0; group < level.groups(); ++group) {
      gate_rows(operands.weights[group], weight_shape(level, 0), group,
                [&](std::size_t layer) { return call.weights.slice(layer * stages, 1); });
      if (!call.biases.empty() && !level.adds_biases()) {
        gate_rows(operands.biases[group], level.group_gate_rows(), group,
                  [&](std::size_t layer) { return call.biases_of(layer); });
      }
    }
    if (level.first_layer > 0 && !call.dropout_masks.empty()) {
      operands.dropout_mask =
          call.dropout_masks[level.first_layer / level.directions - 1].contiguous();
    }
    for (int direction = 0; direction < level.directions; ++direction) {
      const std::size_t layer = level.layer(direction);
      if (level.kind->rules[0].turns || level.adds_biases()) {
        std::ranges::transform(
            call.biases_of(layer), operands.bias_terms[direction].begin(),
            [&](const at::Tensor& term) { return dense_as(term, mixed_type(term, level)); });
      }
      for (int stage = 0; stage < stages && !call.zoneout_masks.empty(); ++stage) {
        operands.zoneout_masks[stage][direction] =
            call.zoneout_masks[layer * stages + stage].contiguous();
      }
      steps(operands.histories[direction], call.history_of(layer), level.padded_features,
            saves_input);
      if (level.has_two_stages()) {
        const at::Tensor& source = call.weights[2 * layer + 1];
        at::Tensor& target = operands.cell_weights[direction];
        if (allocates(target, source, weight_shape(level, 1))) {
          copies.push_back({by_taps(source, kCellTaps), by_taps(target, kCellTaps)});
        }
        steps(activations.first_cells[direction], subview(entry(call.cells, 0), 0, layer, 1),
              level.padded_cells, call.trains());
      }
    }
  }
};

}  // namespace

void Execution::prepare_operands(std::size_t first, std::size_t end, const at::Tensor& input) {
  Copies copies;
  for (std::size_t depth = first; depth < end; ++depth) {
    OperandMaker{levels[depth], copies}.all(call, depth == first ? input : at::Tensor(),
                                            operands[depth], activations[depth]);
  }
  if (!copies.empty()) {
    backend_of(input).copy(copies);
  }
}

void Execution::visit_saved(
    c10::function_ref<void(at::Tensor&, c10::SymIntArrayRef, at::ScalarType)> visit) {
  const c10::SymInt size0 = call.input.sym_size(0);
  const c10::SymInt size1 = call.input.sym_size(1);
  const c10::SymInt sequences = call.layout.sequences(call.input);
  const auto visit_input = [&](std::size_t depth) {
    visit(operands[depth].input, {size0, size1, levels[depth].padded_features}, call.dtype);
  };
  for (std::size_t depth = 1; depth < levels.size(); ++depth) {
    visit_input(depth);
  }
  if (call.plan[kSavesInput] != 0) {
    visit_input(0);
    for (std::size_t layer = 0; !call.histories.empty() && layer < call.layers(); ++layer) {
      const std::size_t depth = layer / call.directions();
      if (const Level& level = levels[depth]; level.window > 1) {
        visit(operands[depth].histories[layer - level.first_layer],
              {level.window - 1, sequences, level.padded_features}, call.dtype);
      }
    }
  }
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    const Level& level = levels[depth];
    // An operand that is the caller's own tensor reaches backward as an argument.
    const auto visit_if_copied = [&](at::Tensor& operand, const at::Tensor& source,
                                     at::IntArrayRef shape) {
      if (must_copy(level, source, shape)) {
        visit(operand, c10::fromIntArrayRefSlow(shape), call.dtype);
      }
    };
    for (int group = 0; group < level.groups(); ++group) {
      const std::size_t layer = level.layer(group * level.group_size);
      visit_if_copied(operands[depth].weights[group], call.weights[layer * level.kind->stages],
                      weight_shape(level, 0));
      // The small path, which runs turning rules, copies no bias. A sum of two is made in each
      // pass.
      if (call.bias_terms() == 1 && !level.kind->rules[0].turns) {
        visit_if_copied(operands[depth].biases[group], call.biases[layer], level.group_gate_rows());
      }
      if (level.saves_gate_matrix) {
        visit(activations[depth].gates[group], {size0 * size1, level.group_gate_rows()},
              call.dtype);
      }
    }
    for (int direction = 0; level.has_two_stages() && direction < level.directions; ++direction) {
      visit_if_copied(operands[depth].cell_weights[direction],
                      call.weights[2 * level.layer(direction) + 1], weight_shape(level, 1));
      visit(activations[depth].cells[direction], {size0, size1, level.padded_cells}, call.dtype);
      if (!call.cells.empty()) {
        visit(activations[depth].first_cells[direction], {1, sequences, level.padded_cells},
              call.dtype);
      }
    }
    for (int stage = 0; stage < level.kind->stages; ++stage) {
      visit(activations[depth].checkpoints[stage], level.checkpoint_count(stage, call.input),
            level.cell_type());
    }
  }
}

at::Tensor unpadded_weight_grad(const Level& level, int direction, int stage,
                                const at::Tensor& padded) {
  const std::int64_t window = stage == 0 ? level.window : kCellTaps;
  const std::int64_t features = stage == 0 ? level.features : level.units[0];
  const std::int64_t rows = stage == 0 ? level.gate_rows() : level.rows_of(1);
  const auto blocks =
      stage == 0 ? row_blocks(level, direction) : c10::SmallVector<RowBlock, 2>{{0, rows, 0, rows}};
  if (blocks.size() == 1 && padded.size(1) == window * features) {
    return subview(padded, 0, blocks[0].first_padded_row, rows);
  }
  at::Tensor grad = allocate({rows, window * features}, padded);
  Copies copies;
  for (const RowBlock& block : blocks) {
    const at::Tensor source =
        by_taps(subview(padded, 0, block.first_padded_row, block.rows), window);
    copies.push_back({subview(source, 2, 0, features),
                      by_taps(subview(grad, 0, block.first_row, block.rows), window)});
  }
  backend_of(grad).copy(copies);
  return grad;
}

at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous()
                          : tensor;
}

at::ScalarType mixed_type(const at::Tensor& parameter, const Level& level) {
  return parameter.scalar_type() == level.dtype ? level.dtype : level.cell_type();
}

kernels::Mixed mixed(const at::Tensor& tensor) {
  return {address(tensor), tensor.defined() && tensor.scalar_type() == at::kFloat ? 1 : 0};
}

void LevelPass::describe_bias_terms(kernels::Mixed (&terms)[2], int direction) const {
  std::ranges::transform(operands.bias_terms[direction], terms, mixed);
}

}  // namespace torchqrnn::ops::levels
