// All of DropInLSTM's forward pass as one operator, since small steps are bound by the host.
#pragma once

#include <vector>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// Returns the output, h_n, c_n and, with `carry_history`, the history. The lists hold one tensor
/// per layer and direction; `biases` and `projections` may be empty.
std::vector<at::Tensor> lstm_stack(const at::Tensor& input, const OptionalTensor& h_0,
                                   const OptionalTensor& c_0, const OptionalTensor& history,
                                   const OptionalTensor& lengths, at::TensorList weights,
                                   at::TensorList biases, at::TensorList projections,
                                   std::int64_t window, double dropout, double zoneout,
                                   bool training, bool bidirectional, bool batch_first,
                                   bool carry_history);

}  // namespace torchqrnn::ops
