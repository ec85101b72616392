// Runs layers straight on the kernels, under one autograd node. It serves eager calls on plain
// tensors; whatever traces or transforms a call gets the operators, which it can look through.
#pragma once

#include <vector>

#include "ops/layers/layer.h"
#include "ops/layers/relay.h"

namespace torchqrnn::ops::direct {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// Checked layers, each fed by those before it.
struct Run {
  SequenceLayout layout;  ///< In the order of time: each layer has its own direction.
  at::Tensor input;
  Layers layers;
  std::size_t directions = 1;
  at::Tensor first_cells{};    ///< Optional (layers, B, H).
  at::Tensor first_outputs{};  ///< The same for second stages.
  Tensors histories{};         ///< An optional (window − 1, B, I) for each layer.
  double dropout = 0;          ///< Between the layers.
  bool returns_inputs = false;
  bool rounds_cells = false;  ///< The last ones, to the output's dtype.
  Relay* relay = nullptr;
};

struct Results {
  Pooled last;           ///< The last output, and a row of each state per layer.
  Tensors later_inputs;  ///< If asked: those of each level after the first.
};

bool can_run(const Run& run);

/// Projections are left to the caller.
Results run(const Run& run);

}  // namespace torchqrnn::ops::direct
