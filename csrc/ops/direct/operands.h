// A level's tensors as its products want them: in one dtype, contiguous, and padded with zeros to
// whole aligned rows. What already fits is not copied.
#pragma once

#include "ops/direct/backend.h"

namespace torchqrnn::ops::direct {

struct Operands {
  /// The input may be one that was padded before. With `joins`, directions that read the same taps
  /// form a group, which shares each product.
  Operands(const Level& own, const at::Tensor& source, bool joins);

  const Level& level;
  const Backend& backend;
  std::int64_t features;   ///< Padded.
  std::int64_t gate_rows;  ///< Of one direction, padded.
  int group_size;

  at::Tensor input;                    ///< The caller's first two sizes, and `features`.
  PerDirection<at::Tensor> weights;    ///< Per group: (group_size · gate_rows, window · features).
  PerDirection<at::Tensor> biases;     ///< Per group.
  PerDirection<at::Tensor> histories;  ///< Per direction.

  int groups() const { return level.directions() / group_size; }
  int group_of(int direction) const { return direction / group_size; }
  std::int64_t rows() const { return input.size(0) * input.size(1); }

  /// Where a direction's gates start among its group's.
  std::int64_t first_gate(int direction) const { return direction % group_size * gate_rows; }
};

/// A view, without the dispatcher's cost where it would be the whole.
inline at::Tensor part(const at::Tensor& tensor, int dim, std::int64_t first, std::int64_t count) {
  if (count == tensor.size(dim)) {
    return tensor;
  }
  at::DimVector sizes(tensor.sizes());
  sizes[dim] = count;
  return tensor.as_strided(sizes, tensor.strides(), tensor.storage_offset() + first * tensor.stride(dim));
}

}  // namespace torchqrnn::ops::direct
