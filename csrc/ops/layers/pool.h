// Pooling alone, for gates that a user's module or the decoder has made.
#pragma once

#include "ops/kinds/kind.h"

namespace torchqrnn::ops {

/// True with this chance, in the first two sizes of `steps`.
at::Tensor draw_mask(const at::Tensor& like, const at::Tensor& steps, const c10::SymInt& units,
                     double chance, const std::optional<at::Generator>& generator = {});

/// Returns the output, and the last cell in float32 at least. `pooling` is "f", "fo" or "ifo".
std::tuple<at::Tensor, at::Tensor> pool(const SequenceLayout& layout, const at::Tensor& gates,
                                        const OptionalTensor& cell, std::string_view pooling,
                                        double zoneout, bool training);

}  // namespace torchqrnn::ops
