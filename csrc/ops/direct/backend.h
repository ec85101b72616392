// What differs between devices.
#pragma once

#include "ops/direct/level.h"
#include "ops/scan/backend.h"
#include "ops/window/backend.h"

namespace torchqrnn::ops::direct {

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
  ScanKernel scan;
  WindowKernel window;
  at::Tensor (*allocate)(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device);
  at::Tensor (*sum_rows)(const at::Tensor& matrix);
  /// Sets the level's path and precision.
  void (*plan)(Level& level, const at::Tensor& input, bool training);
  void (*copy)(c10::ArrayRef<Copy> copies);
  /// Makes `output`, with this dtype, if it is undefined.
  void (*multiply)(const Product& product, at::Tensor& output, at::ScalarType dtype);

  // Only a GPU has these.

  /// Of a matrix with contiguous rows.
  void (*clear)(const at::Tensor& matrix) = nullptr;
  /// A copy of a contiguous float32 matrix's transpose, with zeros up to this many columns.
  at::Tensor (*transposed)(const at::Tensor& matrix, std::int64_t columns) = nullptr;
  /// The paths on which a stage is one kernel. Its outputs, or their gradients, have contiguous and
  /// evenly spaced rows. Forward returns the checkpoints, if it trains.
  at::Tensor (*forward_at_once)(const Level& level, int stage, const States& states,
                                const PerDirection<at::Tensor>& outputs, bool training) = nullptr;
  void (*backward_at_once)(const Level& level, int stage, const States& states,
                           const PerDirection<at::Tensor>& output_grads,
                           const GateGrads& grads) = nullptr;
  at::Tensor (*allocate_bias_sums)(const Level& level) = nullptr;
  /// Writes nothing of the scan's. The result starts with a relay's `decay` and `leaving`.
  ScanKernel summarize = nullptr;
};

const Backend& cpu_backend();
const Backend& cuda_backend();

/// Null for a device without one.
inline const Backend* backend_of(const at::Tensor& tensor) {
#ifdef TORCHQRNN_WITH_CUDA
  if (tensor.is_cuda()) {
    return &cuda_backend();
  }
#endif
  return tensor.is_cpu() ? &cpu_backend() : nullptr;
}

/// On the device of `like`, and with its dtype unless another is given.
inline at::Tensor allocate(at::IntArrayRef sizes, const at::Tensor& like,
                           std::optional<at::ScalarType> dtype = {}) {
  return backend_of(like)->allocate(sizes, dtype.value_or(like.scalar_type()), like.device());
}

}  // namespace torchqrnn::ops::direct
