// `_reset_recurrence`: c = x + (1 − f)·c, or if it `turns`, c = x + f·c with each pair of units as
// a complex number. Its derivatives of every order, in both modes, are the
// same operator again, so it alone needs rules for torch.func and ONNX. Those for vmap and ONNX are
// in the Python package.
#pragma once

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// `f` and `x` are (T, B, H) and `first` is (1, B, H), all float32 or all float64. `resets` is
/// (T, B), and needs f in [0, 1], or no longer than 1.
at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse, bool turns);

/// What a step keeps of a value.
at::Tensor decayed(const at::Tensor& f, const at::Tensor& value, bool turns);

/// The first or the second unit of each pair, and those joined again.
at::Tensor units_of_pairs(const at::Tensor& tensor, int unit);
at::Tensor joined_pairs(const at::Tensor& firsts, const at::Tensor& seconds);

}  // namespace torchqrnn::ops
