#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torchqrnn {

/// c_t = f_t · x_t + (1 − f_t) · c_{t−1} for every step, so f = 0 keeps the state.
///
/// `x` has time first (second with `batch_first`) and any trailing shape. `f` has the same rank
/// and broadcasts to it. `hidden_init` has the shape of one step, with or without a leading 1.
at::Tensor forget_mult(const at::Tensor& f, const at::Tensor& x,
                       const std::optional<at::Tensor>& hidden_init = std::nullopt,
                       bool reverse = false, bool batch_first = false);

}  // namespace torchqrnn
