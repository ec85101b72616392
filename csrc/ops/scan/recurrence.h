// `_reset_recurrence`: c = x + (1 − f)·c. Its derivatives of every order, in both modes, are the
// same operator again, so it alone needs rules for torch.func and ONNX. Those for vmap and ONNX are
// in the Python package.
#pragma once

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// `f` and `x` are (T, B, H) and `first` is (1, B, H), all float32 or all float64. `resets` is
/// (T, B), and needs f in [0, 1].
at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse);

}  // namespace torchqrnn::ops
