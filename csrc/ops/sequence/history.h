// The last inputs of a layer, which its window needs in the next call.
#pragma once

#include <vector>

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// Checks a layer's input and the (width − 1, B, I) history that stands before its first step.
void check_history(const SequenceLayout& layout, const at::Tensor& input,
                   const OptionalTensor& history, std::int64_t width);

/// The last inputs of each sequence's last piece, oldest first, as (width − 1, B, I). It may be a
/// view.
at::Tensor latest_inputs(const SequenceLayout& layout, const at::Tensor& input,
                         const OptionalTensor& history, std::int64_t width);

/// A checked copy of them, in the dtype of a returned state.
at::Tensor next_history(const SequenceLayout& layout, const at::Tensor& input,
                        const OptionalTensor& history, std::int64_t width);

/// One layer's (width − 1, B, I) history out of a state's (L, B, n).
at::Tensor layer_history(const at::Tensor& joined, std::int64_t layer, std::int64_t width,
                         const c10::SymInt& features);

/// The inverse, for one layer: (1, B, n). It may be a view.
at::Tensor as_history_row(const at::Tensor& history);

/// A checked copy of that.
at::Tensor flatten_history(const at::Tensor& history);

/// Stacks flattened histories, padded on the right to the longest.
at::Tensor join_histories(at::TensorList histories);

}  // namespace torchqrnn::ops
