#include "ops/direct/operands.h"

#include <ATen/OpMathType.h>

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
    level.padded_gate_rows = padded(level.gate_rows);
    const bool has_products = training || level.path == Path::Portable;
    level.group_size = has_products && level.window == 1 && alignment_ > 1 ? level.directions : 1;
  }

  /// An input or a history. Backward needs a copy of one that the caller `may_change`.
  at::Tensor steps(const at::Tensor& source, bool may_change) {
    const std::int64_t features = level_.padded_features;
    if (!source.defined() ||
        (fits(source, source.size(0) * source.size(1) * features) && !(training_ && may_change))) {
      return source;
    }
    return copies_
        .emplace_back(Copy{source, room({source.size(0), source.size(1), features}, source)})
        .target;
  }

  void parameters(const Layer& layer, int direction) {
    const std::int64_t rows = level_.padded_gate_rows;
    const std::int64_t depth = level_.window * level_.padded_features;
    at::Tensor& weight = level_.weights[level_.group_of(direction)];
    if (level_.group_size == 1 && fits(layer.weight, rows * depth)) {
      weight = layer.weight;
    } else {
      weight = weight.defined() ? weight : room({level_.group_size * rows, depth}, layer.weight);
      copies_.push_back(
          {by_taps(layer.weight, level_.window),
           by_taps(part(weight, 0, level_.first_gate(direction), rows), level_.window)});
    }
    if (!is_given(layer.bias)) {
      return;
    }
    at::Tensor& bias = level_.biases[level_.group_of(direction)];
    if (level_.group_size == 1 && fits(*layer.bias, rows)) {
      bias = *layer.bias;
    } else {
      bias = bias.defined() ? bias : room({level_.group_size * rows}, layer.weight);
      copies_.push_back(
          {as_one_row(*layer.bias), as_one_row(part(bias, 0, level_.first_gate(direction), rows))});
    }
  }

  void copy() const {
    if (!copies_.empty()) {
      backend_.copy(copies_);
    }
  }

 private:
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
      .weight_grad_type = first.weight.scalar_type() == dtype ? dtype : at::toOpMathType(dtype)};
  for (int direction = 0; direction < level.directions; ++direction) {
    level.reverse[direction] = run.layers[first_row + direction].reverse;
    level.masks[direction] = level.pooling.draw_mask(input, level.units());
  }
  const Backend& backend = *backend_of(input);
  backend.plan(level, input, training);

  Stager stager(level, backend, training);
  // The operators keep a window, or no input at all, so a program may overwrite it in these cases.
  level.input =
      stager.steps(input, first_row == 0 && (level.window > 1 || level.layout.has_padding() ||
                                             !first.weight.requires_grad()));
  for (int direction = 0; direction < level.directions; ++direction) {
    level.histories[direction] =
        stager.steps(run.histories[first_row + direction], /*may_change=*/true);
    stager.parameters(run.layers[first_row + direction], direction);
  }
  stager.copy();
  return level;
}

at::Tensor without_padding(const Level& level, const at::Tensor& steps) {
  return steps.defined() ? part(steps, 2, 0, level.features) : steps;
}

at::Tensor own_weight(const Level& level, int direction, const at::Tensor& of_group) {
  at::Tensor rows = part(of_group, 0, level.first_gate(direction), level.gate_rows);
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
