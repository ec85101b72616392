// Describes a whole call to the kernels in kernels/cuda/stack: the step and the small path.
#pragma once

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// How many blocks of the small path fit on this card, or 0 if the build has no code for it.
int small_blocks(at::DeviceIndex device);

/// See `Backend`.
at::Tensor forward_in_one_launch(const Call& call, Levels& levels, const StageStates& states);
void backward_in_one_launch(const Call& call, Levels& levels, const at::Tensor& output_grad,
                            const StageStates& states, c10::ArrayRef<Wanted> wanted,
                            std::size_t lowest, c10::SmallVectorImpl<Grads>& grads);

}  // namespace torchqrnn::ops::levels
