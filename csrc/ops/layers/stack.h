// The loop over layers. Every module of both languages runs its layers through it.
#pragma once

#include <vector>

#include "ops/layers/layer.h"
#include "ops/layers/relay.h"
#include "ops/sequence/arrangement.h"

namespace torchqrnn::ops {

/// The state that a caller passes and gets back after the output. Each part has a row per layer.
enum class StateForm : std::uint8_t {
  Layer,            ///< As `Cells`, but the given cell may also be (B, H).
  Cells,            ///< The cells, in the output's dtype; then the next saved inputs.
  Stream,           ///< A QRNNState: the cells, in float32 at least, and the history.
  Lstm,             ///< The last outputs and the cells. The input may be unbatched.
  LstmWithHistory,  ///< Those, and the history.
};

/// Each part is optional, and stands for zeros if it is missing.
struct StackState {
  OptionalTensor cell{};
  /// An LSTM's h_0: the cell of a second stage. Otherwise only a sequence without steps returns it.
  OptionalTensor last_output{};
  OptionalTensor history{};  ///< (L, B, n)
  /// In place of `history`, each layer's (window − 1, B, I) or nothing. Unless this is empty, the
  /// next ones are returned for each layer with a window above 1.
  std::vector<OptionalTensor> saved_inputs{};
};

struct StackOptions {
  StateForm form = StateForm::Cells;
  bool bidirectional = false;  ///< The layers come in pairs, whose outputs are joined.
  bool dense = false;
  double dropout = 0;
  bool training = false;
  /// More layers follow elsewhere, so return their input: with dropout, and dense if asked.
  bool feeds_more = false;
  /// Its state goes on to another part of the same call, so the cells are not rounded.
  bool is_part = false;
  Relay* relay = nullptr;  ///< For a piece of time, whose batch is not ragged and has steps.

  bool is_lstm() const { return form == StateForm::Lstm || form == StateForm::LstmWithHistory; }
  bool returns_history() const {
    return form == StateForm::Stream || form == StateForm::LstmWithHistory;
  }
  std::size_t directions() const { return bidirectional ? 2 : 1; }
};

/// Returns the output, then the state. It checks everything before the first layer runs.
std::vector<at::Tensor> stack(const Batch& batch, Layers layers, const StackState& state,
                              const StackOptions& options);

/// The same for layers that were checked against a batched input.
std::vector<at::Tensor> run_stack(const Batch& batch, Layers layers, const StackState& state,
                                  const StackOptions& options);

}  // namespace torchqrnn::ops
