// A caller's lengths and resets, checked against a 3-dimensional input.
#pragma once

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// Returns the lengths as int64. Where their values can be read they are checked now, and come back
/// contiguous on the CPU; that waits for a GPU that holds them. Otherwise they are checked when the
/// graph runs. The result may be the argument.
at::Tensor inspected_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                             std::string_view name);

/// Whether `inspected_lengths` could read these values.
bool are_known(const at::Tensor& lengths, const at::Tensor& input);

/// Inspected lengths as kernels take them: a copy on the input's device, clamped to [0, T].
at::Tensor kernel_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first);

/// Both steps at once.
at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                           std::string_view name);

/// The input may also be unbatched. Returns the resets on its device, and never waits for a GPU
/// unless they must leave it.
at::Tensor checked_resets(const at::Tensor& resets, const at::Tensor& input);

}  // namespace torchqrnn::ops
