// Both passes over the levels of a run, below autograd.
#pragma once

#include "ops/direct/level.h"

namespace torchqrnn::ops::direct {

/// What a forward pass leaves for backward.
struct Tape {
  std::vector<Level> levels;
  at::Tensor first_cells;    ///< Contiguous, and in float32 at least.
  at::Tensor first_outputs;  ///< The same for second stages.
  double dropout = 0;
  bool returns_inputs = false;
  at::ScalarType input_type = at::kFloat;
  const Relay* relay = nullptr;

  std::size_t layers() const { return levels.size() * levels[0].directions; }
};

/// A run's differentiable tensors, or their gradients, in one list. Missing ones keep their place.
struct Slots {
  static constexpr std::size_t kInput = 0;
  static constexpr std::size_t kFirstCells = 1;
  static constexpr std::size_t kFirstOutputs = 2;
  static constexpr std::size_t weight(std::size_t row) { return 3 + 4 * row; }
  static constexpr std::size_t bias(std::size_t row) { return weight(row) + 1; }
  static constexpr std::size_t history(std::size_t row) { return weight(row) + 2; }
  static constexpr std::size_t cell_weight(std::size_t row) { return weight(row) + 3; }
  static constexpr std::size_t count(std::size_t layers) { return weight(layers); }
};

/// The same for its results. The later inputs follow these.
enum ResultSlot : std::uint8_t { kOutput, kLastCells, kLastOutputs, kLaterInputs };

/// Fills the tape, if one is given.
std::vector<at::Tensor> forward_levels(const Run& run, Tape* tape);

std::vector<at::Tensor> backward_levels(const Tape& tape, at::TensorList result_grads,
                                        const std::vector<bool>& wanted);

/// The values of the run's slots, outside any graph.
std::vector<at::Tensor> slots_of(const Tape& tape);

/// The same results from operators, with the masks that were drawn.
std::vector<at::Tensor> replay_levels(const Tape& tape, at::TensorList slots);

}  // namespace torchqrnn::ops::direct
