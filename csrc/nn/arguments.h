// What the modules share in handling states, lengths and packed sequences.
#pragma once

#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/state.h>

#include <vector>

#include "ops/sequence/lengths.h"

namespace torchqrnn::detail {

inline at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& sequence,
                                  bool batch_first, const char* name = "lengths") {
  return lengths.defined() ? ops::checked_lengths(lengths, sequence, batch_first, name) : lengths;
}

void check_stack_state(const QRNNState& state, std::int64_t layers, std::int64_t units,
                       std::int64_t history_size, const at::Tensor& input, std::int64_t batch);

/// Joins the states that a stack's layers returned.
QRNNState join_states(const std::vector<QRNNState>& states);

/// A packed sequence of the same shape, on the device of `data`.
inline torch::nn::utils::rnn::PackedSequence with_data(
    const torch::nn::utils::rnn::PackedSequence& packed, const at::Tensor& data) {
  const auto moved = [&](const at::Tensor& order) {
    return order.defined() ? order.to(data.device()) : order;
  };
  return torch::nn::utils::rnn::PackedSequence(
      data, packed.batch_sizes(), moved(packed.sorted_indices()), moved(packed.unsorted_indices()));
}

}  // namespace torchqrnn::detail
