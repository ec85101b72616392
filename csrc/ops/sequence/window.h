// A layer's window over time, and the history that carries it from one call to the next, in ATen's
// operators. The engine's paths have kernels of their own for the window.
#pragma once

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// In ONNX, `new_zeros` would become a ConstantOfShape without a value, which tract misreads.
inline at::Tensor zeros(const at::Tensor& like, c10::SymIntArrayRef shape) {
  return like.new_full_symint(shape, 0);
}

/// Puts the taps [x_t, x_{t−1}, …] side by side. The optional `history` is (width − 1, B, I),
/// oldest step first, and stands before the first step. Padding gets zeros, and so does a tap that
/// would reach across a reset. The batch must not be ragged.
at::Tensor window(const SequenceLayout& layout, const at::Tensor& input,
                  const OptionalTensor& history, std::int64_t width);

/// Returns what a layer's linear map is applied to: the window, or the input where that is the
/// same.
at::Tensor linear_input(const SequenceLayout& layout, const at::Tensor& input,
                        const OptionalTensor& history, std::int64_t width);

/// Returns the history for the next call: each sequence's last inputs since its last reset, oldest
/// first, as (width − 1, B, I). The result may be a view of the input.
at::Tensor latest_inputs(const SequenceLayout& layout, const at::Tensor& input,
                         const OptionalTensor& history, std::int64_t width);

/// Checks its arguments, and returns a copy of the `latest_inputs` in the dtype of a state.
at::Tensor next_history(const SequenceLayout& layout, const at::Tensor& input,
                        const OptionalTensor& history, std::int64_t width);

/// Returns one layer's (width − 1, B, I) history out of a state's (L, B, n).
at::Tensor layer_history(const at::Tensor& joined, std::int64_t layer, std::int64_t width,
                         const c10::SymInt& features);

/// Returns one layer's history as a (1, B, n) row of a state. The result may be a view.
at::Tensor as_history_row(const at::Tensor& history);

/// Checks the history, and returns a copy of `as_history_row`.
at::Tensor flatten_history(const at::Tensor& history);

/// Stacks rows of a state's history, padded on the right to the longest.
at::Tensor join_histories(at::TensorList histories);

}  // namespace torchqrnn::ops
