// Sums over the ranks that autograd can pass through. Every rank must run their backward.
#pragma once

#include "distributed/collectives.h"

namespace torchqrnn::parallel::detail {

/// Returns the sums, and then `attached` as it is: a gradient of any result reaches all the inputs.
std::vector<at::Tensor> sum_over_ranks(const ProcessGroup& group, std::vector<at::Tensor> tensors,
                                       const at::Tensor& attached = {});

/// The same values, whose gradients are summed.
std::vector<at::Tensor> with_summed_grads(const ProcessGroup& group, at::TensorList tensors);

}  // namespace torchqrnn::parallel::detail
