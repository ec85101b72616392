// Describes a level to the Hopper kernels in kernels/cuda/sm90, for fused.cpp and its weight
// gradients.
#pragma once

#include "kernels/cuda/sm90/launch.h"
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {

namespace sm90 = kernels::cuda::sm90;

inline int row_bytes(const at::Tensor& matrix) {
  return static_cast<int>(matrix.stride(0) * matrix.element_size());
}

/// `steps` has a row for each token. The history and the weight are optional.
inline sm90::Source describe_source(const at::Tensor& steps, const at::Tensor& history,
                                    const at::Tensor& weight = {}) {
  return {address(steps), address(history, history.defined() ? history.numel() : 0),
          address(weight), row_bytes(steps), weight.defined() ? row_bytes(weight) : 0};
}

/// True if `find_own_weight_grads` should be faster than the library's GEMMs.
bool prefers_own_weight_grads(const Backward& pass);

/// Finds all the wanted gradients of the level's weights. `window_rows` is the table that
/// `sm90::launch_tables` fills.
void find_own_weight_grads(const Backward& pass, const at::Tensor& window_rows,
                           const PerDirection<at::Tensor>& gate_grads);

}  // namespace torchqrnn::ops::levels
