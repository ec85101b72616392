// What differs between devices.
#pragma once

#include "ops/levels/level.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops::levels {

/// Of three dimensions each. The target is contiguous, and gets zeros where it is larger.
struct Copy {
  at::Tensor source;
  at::Tensor target;
  at::Tensor addend{};  ///< Optional, with the source's sizes.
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

  /// Sets each level's precision, and the path that would be fastest. The input may be symbolic.
  void (*plan)(Levels& levels, const at::Tensor& input, bool training) = nullptr;
  /// Of a matrix with contiguous rows.
  void (*clear)(const at::Tensor& matrix) = nullptr;
  /// A copy of a contiguous float32 matrix's transpose, with zeros up to this many columns.
  at::Tensor (*transposed)(const at::Tensor& matrix, std::int64_t columns) = nullptr;
  /// Of a stage. Its outputs, or their gradients, have contiguous and evenly spaced rows.
  void (*fused_forward)(const Level& level, int stage, const States& states,
                        const PerDirection<at::Tensor>& outputs) = nullptr;
  void (*fused_backward)(const Level& level, int stage, const States& states,
                         const PerDirection<at::Tensor>& output_grads,
                         const GateGrads& grads) = nullptr;
  at::Tensor (*allocate_bias_sums)(const Level& level) = nullptr;
  /// Writes nothing of the scan's. The result starts with a relay's `decay` and `leaving`.
  ScanKernel summarize = nullptr;
  /// All levels, with the dropout between them. Returns the output.
  at::Tensor (*forward_in_one_launch)(const Call& call, Levels& levels,
                                      const StageStates& states) = nullptr;
  /// From the last level down to `lowest`, without the histories. The gradient may be undefined.
  void (*backward_in_one_launch)(const Call& call, Levels& levels, const at::Tensor& output_grad,
                                 const StageStates& states, c10::ArrayRef<Wanted> wanted,
                                 std::size_t lowest, c10::SmallVectorImpl<Grads>& grads) = nullptr;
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
