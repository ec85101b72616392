// A level's matrix products: its gates, and the gradients of its input and its weights.
#pragma once

#include "ops/direct/operands.h"

namespace torchqrnn::ops::direct {

/// (rows, group_size · gate_rows). Its padding may hold anything.
at::Tensor group_gates(const Operands& operands, int group);

/// Adds what follows from a group's gate gradients. The input's gradient stays a padded matrix.
void add_product_grads(const Operands& operands, int group, const at::Tensor& gate_grads,
                       const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::direct
