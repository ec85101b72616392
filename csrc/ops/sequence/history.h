// The last inputs of a layer, which its window needs in the next call.
#pragma once

#include <vector>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// Each sequence's last valid inputs, oldest first, as (width − 1, B, I). It may be a view.
at::Tensor latest_inputs(const at::Tensor& input, const OptionalTensor& history,
                         const OptionalTensor& lengths, std::int64_t width, bool reverse,
                         bool batch_first);

/// A copy of them.
at::Tensor next_history(const at::Tensor& input, const OptionalTensor& history,
                        const OptionalTensor& lengths, std::int64_t width, bool reverse,
                        bool batch_first);

/// One layer's (width − 1, B, I) history out of a state's (L, B, n).
at::Tensor layer_history(const at::Tensor& joined, std::int64_t layer, std::int64_t width,
                         const c10::SymInt& features);

/// The inverse, for one layer: (1, B, n).
at::Tensor flatten_history(const at::Tensor& history);

/// Stacks flattened histories, padded on the right to the longest.
at::Tensor join_histories(at::TensorList histories);

}  // namespace torchqrnn::ops
