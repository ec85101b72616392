// Both passes over the levels of a run, below autograd.
#pragma once

#include "ops/direct/level.h"

namespace torchqrnn::ops::direct {

/// What backward needs of one level.
struct Record {
  Level level;
  Kept kept{};
  at::Tensor dropout_mask{};  ///< Of its input.
};

/// A run's differentiable tensors, or their gradients, in one list. Missing ones keep their place.
struct Slots {
  static constexpr std::size_t kInput = 0;
  static constexpr std::size_t kFirstCells = 1;
  static constexpr std::size_t weight(std::size_t row) { return 2 + 3 * row; }
  static constexpr std::size_t bias(std::size_t row) { return weight(row) + 1; }
  static constexpr std::size_t history(std::size_t row) { return weight(row) + 2; }
  static constexpr std::size_t count(std::size_t layers) { return weight(layers); }
};

/// The same for its results. The later inputs follow these.
enum ResultSlot : std::uint8_t { kOutput, kLastCells, kLastOutputs, kLaterInputs };

Level level_of(const Run& run, std::size_t first_row, at::ScalarType dtype);

/// Fills `records` if it is given.
std::vector<at::Tensor> forward_levels(const Run& run, at::ScalarType dtype, std::vector<Record>* records);

std::vector<at::Tensor> backward_levels(const Run& run, std::vector<Record> records, at::TensorList result_grads, const std::vector<bool>& wanted);

/// The same results from operators, with the masks that were drawn.
std::vector<at::Tensor> replay_levels(const Run& run, const std::vector<Record>& records);

}  // namespace torchqrnn::ops::direct
