// The loop over layers. It hands the operator pair as many levels at a time as it can take.
#pragma once

#include <functional>

#include "ops/layers/layer.h"
#include "ops/sequence/arrangement.h"

namespace torchqrnn::ops {

/// A missing part stands for zeros. All have their batch in dimension 1.
struct State {
  OptionalTensor cell{};  ///< (layers, B, H)
  /// An LSTM's h: the cell of a second stage. Otherwise only a sequence without steps returns it.
  OptionalTensor last_output{};
  /// Each layer's (window − 1, B, I). If this is empty, so is that of the next state.
  c10::SmallVector<OptionalTensor, 4> histories{};

  State map(const std::function<at::Tensor(const at::Tensor&)>& function) const;
  State rows(std::size_t first, std::size_t count) const;
};

/// The states of consecutive layers (0) or sequences (1), as one on this device.
State join_states(c10::ArrayRef<State> states, int dim, at::Device device);

struct LoopOptions {
  bool bidirectional = false;  ///< The layers come in pairs, whose outputs are joined.
  bool dense = false;
  double dropout = 0;  ///< In training.
  bool training = false;
  /// More layers follow elsewhere, so return their input: with dropout, and dense if asked.
  bool feeds_more = false;
  bool rounds_cells = false;  ///< The last ones, from float32 to the dtype of the products.
  std::optional<at::Generator> generator{};  ///< For the masks, in place of the device's.

  std::size_t directions() const { return bidirectional ? 2 : 1; }
};

struct Result {
  at::Tensor output;
  State state;  ///< Its histories may be views.
};

/// For layers and a state that were checked against a batched input.
Result run_layers(const Batch& batch, Layers layers, const State& state,
                  const LoopOptions& options);

}  // namespace torchqrnn::ops
