// One checked call of the stack as several: each has some of its layers and some of its batch.
#pragma once

#include <functional>

#include "ops/layers/stack.h"

namespace torchqrnn::ops {

/// Its state has an entry of `saved_inputs` for each layer, whatever the call's form.
struct Part {
  at::Tensor output;
  StackState state;
};

/// The call's state for `count` layers from `first` on.
StackState state_of_rows(const StackState& state, Layers layers, std::size_t first,
                         std::size_t count);

Part run_part(const Batch& batch, Layers layers, const StackState& state, StackOptions options);

/// Applies `function` to each tensor, all of which have their batch in dimension 1.
StackState map_state(StackState state,
                     const std::function<at::Tensor(const at::Tensor&)>& function);

/// The states of the same layers for consecutive sequences, as one.
StackState join_sequences(c10::ArrayRef<StackState> states);

/// What `stack` returns, from the last states of consecutive layers. `given` was the first.
std::vector<at::Tensor> as_results(const at::Tensor& input, const at::Tensor& output,
                                   c10::ArrayRef<StackState> states, const StackState& given,
                                   const StackOptions& options);

}  // namespace torchqrnn::ops
