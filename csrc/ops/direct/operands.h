// Makes a level's operands, and the caller's tensors back from them.
#pragma once

#include "ops/direct/backend.h"

namespace torchqrnn::ops::direct {

/// Plans the level that starts at `first_row`, and copies what does not fit its products.
Level prepare_level(const Run& run, std::size_t first_row, const at::Tensor& input,
                    at::ScalarType dtype, bool training);

at::Tensor allocate_output(const Level& level);

/// Makes room for what a direction's first stage hands to its second, and returns it unpadded.
at::Tensor allocate_cells(Level& level, int direction);

/// An input or a history without its padding. It may be undefined.
at::Tensor without_padding(const Level& level, const at::Tensor& steps);

/// A direction's bias, or its weight or that one's gradient, out of the group's.
at::Tensor own_rows(const Level& level, int direction, const at::Tensor& of_group);
at::Tensor own_weight(const Level& level, int direction, const at::Tensor& of_group);

/// A tensor that a hook gave back may lie anywhere.
at::Tensor aligned_again(const at::Tensor& operand);

}  // namespace torchqrnn::ops::direct
