// A level's matrix products: its gates, and the gradients of its input and its weights.
#pragma once

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// (rows, group_size · gate_rows). Its padding may hold anything.
at::Tensor group_gates(const Level& level, int group);

/// Adds the product over a direction's cells to the gates of its second stage.
void add_cell_gates(const Level& level, int direction, const at::Tensor& gates);

/// Its backward. Returns the gradient of the cells, with contiguous and evenly spaced rows.
at::Tensor cell_grads(const Level& level, int direction, const at::Tensor& gate_grads,
                      const Wanted& wanted, Grads& grads);

/// Room for a group's gate gradients, with zeros in its padding and in any rows beyond the batch's.
at::Tensor allocate_gate_grads(const Level& level, int group);

/// Adds what follows from a group's gate gradients. The input's gradient stays a padded matrix.
void add_product_grads(const Level& level, int group, const at::Tensor& gate_grads,
                       const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::levels
