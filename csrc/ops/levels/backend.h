// What differs between devices.
#pragma once

#include "ops/levels/level.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops::levels {

/// Of three dimensions each. The target is contiguous, and gets zeros where it is larger.
struct Copy {
  at::Tensor source;
  at::Tensor target;
};

/// What the fused backward fills.
struct GateGrads {
  PerDirection<at::Tensor> of_groups{};
  at::Tensor bias_sums{};  ///< Optional rows, whose sum is every bias gradient.
};

struct Backend {
  /// The bytes to which a product's rows are aligned. A device without tensor cores has none, and
  /// gains nothing from rearranging its products.
  std::int64_t alignment;
  at::Tensor (*allocate)(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device);
  at::Tensor (*sum_rows)(const at::Tensor& matrix);
  void (*copy)(c10::ArrayRef<Copy> copies);
  /// Makes `output`, with this dtype, if it is undefined.
  void (*multiply)(const Product& product, at::Tensor& output, at::ScalarType dtype);

  // Only a GPU has these.

  /// Sets the level's precision, and the path that would be fastest. The input may be symbolic.
  void (*plan)(Level& level, const at::Tensor& input, bool training) = nullptr;
  /// Of a matrix with contiguous rows.
  void (*clear)(const at::Tensor& matrix) = nullptr;
  /// A copy of a contiguous float32 matrix's transpose, with zeros up to this many columns.
  at::Tensor (*transposed)(const at::Tensor& matrix, std::int64_t columns) = nullptr;
  /// The paths on which a stage is one kernel. Its outputs, or their gradients, have contiguous and
  /// evenly spaced rows.
  void (*forward_at_once)(const Level& level, int stage, const States& states,
                          const PerDirection<at::Tensor>& outputs) = nullptr;
  void (*backward_at_once)(const Level& level, int stage, const States& states,
                           const PerDirection<at::Tensor>& output_grads,
                           const GateGrads& grads) = nullptr;
  at::Tensor (*allocate_bias_sums)(const Level& level) = nullptr;
  /// Writes nothing of the scan's. The result starts with a relay's `decay` and `leaving`.
  ScanKernel summarize = nullptr;
};

const Backend& cpu_backend();
const Backend& cuda_backend();

inline const Backend& backend_of(const at::Tensor& tensor) {
  return tensor.is_cuda() ? cuda_backend() : cpu_backend();
}

/// On the device of `like`, and with its dtype unless another is given.
inline at::Tensor allocate(at::IntArrayRef sizes, const at::Tensor& like,
                           std::optional<at::ScalarType> dtype = {}) {
  return backend_of(like).allocate(sizes, dtype.value_or(like.scalar_type()), like.device());
}

}  // namespace torchqrnn::ops::levels
