// What a stack refuses, so that a later layer cannot fail after an earlier one has drawn its masks.
#pragma once

#include "ops/layers/stack.h"

namespace torchqrnn::ops {

/// The layers against each other, and against the input's features, dtype and device.
void check_layers(const Batch& batch, Layers layers, const StackOptions& options,
                  bool spans_devices = false);

/// An unbatched state has no `sequences`, and no batch dimension.
void check_stack_state(const at::Tensor& input, const std::optional<c10::SymInt>& sequences,
                       Layers layers, const StackState& state, const StackOptions& options);

/// The last size of a state's history.
c10::SymInt widest_history(Layers layers);

}  // namespace torchqrnn::ops
