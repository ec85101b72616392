// Sequences of unequal length. All tensors here have time first.
#pragma once

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// A caller's lengths as kernels take them. Values outside [0, T] are refused where they can be
/// read, and clamped while tracing or capturing a CUDA graph.
at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                           std::string_view name);

/// Where each sequence ends: the lengths within [0, T], or without them one T for all.
at::Tensor sequence_ends(const at::Tensor& sequence, const OptionalTensor& lengths);

/// (T, B, 1): whether each step lies within its sequence.
at::Tensor valid_steps(const at::Tensor& sequence, const at::Tensor& lengths);

/// Selects rather than multiplies, since the padding may hold NaN.
at::Tensor zero_padding(const at::Tensor& sequence, const OptionalTensor& lengths);

/// Row [n, b] of the result is row [steps[n, b], b] of the sequence, with the step clamped.
at::Tensor gather_steps(const at::Tensor& sequence, const at::Tensor& steps);

/// A copy of the last step that each sequence processed, or of `otherwise` if T is 0. An empty
/// sequence gets a step of padding.
at::Tensor last_step(const at::Tensor& sequence, const at::Tensor& otherwise,
                     const OptionalTensor& lengths, bool reverse);

inline bool has_no_steps(const at::Tensor& sequence) {
  return TORCH_GUARD_OR_FALSE(sequence.sym_size(0).sym_eq(0));
}

}  // namespace torchqrnn::ops
