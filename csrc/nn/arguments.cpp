#include "nn/arguments.h"

#include "ops/sequence/history.h"

namespace torchqrnn::detail {

void check_stack_state(const QRNNState& state, std::int64_t layers, std::int64_t units,
                       std::int64_t history_size, const at::Tensor& input, std::int64_t batch) {
  if (state.cell.defined()) {
    ops::check_state("state.cell", state.cell, {layers, batch, units}, input);
  }
  if (state.history.defined()) {
    ops::check_state("state.history", state.history, {layers, batch, history_size}, input);
  }
}

QRNNState join_states(const std::vector<QRNNState>& states) {
  if (states.size() == 1) {
    return states[0];
  }
  std::vector<at::Tensor> cells;
  std::vector<at::Tensor> histories;
  for (const QRNNState& state : states) {
    cells.push_back(state.cell);
    histories.push_back(state.history);
  }
  return {at::cat(cells), ops::join_histories(histories)};
}

}  // namespace torchqrnn::detail
