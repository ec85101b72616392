// A module's call of its layers, in either language: checks it, turns the caller's state into the
// loop's and back, and lets a wrapper take the call in between.
#pragma once

#include "ops/layers/loop.h"

namespace torchqrnn::ops {

/// The state that a caller passes and gets back. An LSTM's also has its last outputs, and a GRU's
/// has them in place of the cells.
enum class StateForm : std::uint8_t {
  Layer,        ///< As `Cells`, but the given cell may also be (B, H).
  Cells,        ///< The cells, and each layer's history if any is given.
  WithHistory,  ///< The cells, a QRNN's in float32 at least, and the histories as one tensor.
};

struct StackState : State {
  OptionalTensor history{};  ///< (layers, B, n), for `WithHistory`.
};

struct StackResult {
  at::Tensor output;
  StackState state;
};

/// It checks everything before the first layer runs. An LSTM's input may be unbatched.
StackResult stack(const Batch& batch, Layers layers, const StackState& state, StateForm form,
                  LoopOptions options);

/// The layers against each other, and against the input's features, dtype and device.
void check_layers(const Batch& batch, Layers layers, const LoopOptions& options,
                  bool spans_devices = false);

/// An unbatched state has no `sequences`, and no batch dimension.
void check_stack_state(const at::Tensor& input, const std::optional<c10::SymInt>& sequences,
                       Layers layers, const StackState& state, StateForm form);

/// Refuses a call after which a layer's `save_prev_x` would hold the wrong inputs.
void check_can_keep_history(const at::Tensor& input);

/// The output, and then each part of the state that there is.
std::vector<at::Tensor> as_list(StackResult result);

}  // namespace torchqrnn::ops
