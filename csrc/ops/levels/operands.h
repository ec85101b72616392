// Makes a level's operands, and the caller's tensors back from them.
#pragma once

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// Sets the padded sizes and the groups, for rows aligned to this many bytes.
void pad_sizes(Level& level, std::int64_t alignment, bool training);

/// Gives the levels each operand that they lack: the caller's tensor, or a copy if that does not
/// fit. The input is the first one's.
void stage_operands(std::span<Level> levels, const Call& call, const at::Tensor& input);

/// Calls `visit(tensor, shape, dtype)` for all that the call's plan keeps, in order.
using VisitKept = c10::function_ref<void(at::Tensor&, c10::SymIntArrayRef, at::ScalarType)>;
void visit_kept(const Call& call, Levels& levels, VisitKept visit);

at::Tensor allocate_output(const Level& level);

/// Makes room for what a direction's first stage hands to its second, and returns it unpadded.
at::Tensor allocate_cells(Level& level, int direction);

/// An input or a history without its padding. It may be undefined.
at::Tensor without_padding(const Level& level, const at::Tensor& steps);

/// A direction's weight gradient, out of its group's.
at::Tensor own_weight(const Level& level, int direction, const at::Tensor& of_group);

/// It may be undefined.
at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype);

/// The nearest to a parameter's dtype that the kernels read and write.
at::ScalarType mixed_type(const at::Tensor& parameter, const Level& level);

kernels::Mixed mixed(const at::Tensor& tensor);

void describe_bias_terms(kernels::Mixed (&terms)[2], const Level& level, int direction);

/// A tensor that a hook gave back may lie anywhere.
at::Tensor aligned_again(const at::Tensor& operand);

}  // namespace torchqrnn::ops::levels
