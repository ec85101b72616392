// A level is the one or two layers that read the same input, and write one output side by side.
#pragma once

#include <array>

#include "kernels/cuda/path.h"
#include "ops/direct/direct.h"
#include "ops/direct/views.h"

namespace torchqrnn::ops::direct {

using kernels::cuda::Path;

template <typename Value>
using PerDirection = std::array<Value, 2>;

/// One of a level's poolings. The second reads the first one's cells, and writes the output.
struct Stage {
  std::int64_t units = 0;
  std::int64_t first_gate = 0;  ///< Among a direction's padded gates.
  PerDirection<at::Tensor> masks{};
  PerDirection<at::Tensor> checkpoints{};  ///< Only in training.
};

/// What a direction's second stage reads besides the input: a window over the first one's cells.
/// They are operands like the level's own.
struct Cells {
  at::Tensor steps{};
  at::Tensor first{};  ///< Optional: the window's history.
  at::Tensor weight{};
};

/// All that either pass needs, as numbers and tensors.
struct Level {
  SequenceLayout layout;  ///< In the order of time.
  Pooling pooling{};
  Precision precision = Precision::OfLinear;
  int directions = 1;
  PerDirection<bool> reverse{};
  std::int64_t window = 1;
  std::int64_t features = 0;
  std::int64_t gate_rows = 0;         ///< Of one direction, and all stages.
  at::ScalarType dtype = at::kFloat;  ///< Of the products and the output.
  at::ScalarType weight_grad_type = at::kFloat;
  int stage_count = 1;
  std::array<Stage, 2> stages{};

  bool tf32 = false;
  Path path = Path::Portable;

  // The operands as the products want them: in `dtype`, contiguous, and padded with zeros to whole
  // aligned rows. Directions that read the same taps may form a group, which shares each product.
  std::int64_t padded_features = 0;
  std::int64_t padded_gate_rows = 0;  ///< Each stage's are padded by themselves.
  std::int64_t padded_cells = 0;
  int group_size = 1;
  at::Tensor input{};                  ///< The caller's first two sizes, and the features.
  PerDirection<at::Tensor> weights{};  ///< Per group: (group_size · gate rows, window · features).
  PerDirection<at::Tensor> biases{};   ///< Per group.
  PerDirection<at::Tensor> histories{};
  PerDirection<Cells> cells{};

  // What training keeps besides.
  at::Tensor dropout_mask{};         ///< Of the input.
  PerDirection<at::Tensor> gates{};  ///< Per group.

  bool has_two_stages() const { return stage_count == 2; }
  std::int64_t output_units() const { return stages[stage_count - 1].units; }

  /// A stage's rows of the caller's weight.
  std::int64_t rows_of(int stage) const { return stages[stage].units * pooling.rule.gates; }
  std::int64_t first_row_of(int stage) const { return stage * rows_of(0); }

  /// Whether padding lies between the gates of two stages.
  bool has_gap() const { return stages[1].first_gate > rows_of(0); }

  std::int64_t rows() const { return input.size(0) * input.size(1); }
  int groups() const { return directions / group_size; }
  int group_of(int direction) const { return direction / group_size; }

  /// Where a direction's gates start among its group's.
  std::int64_t first_gate(int direction, int stage = 0) const {
    return direction % group_size * padded_gate_rows + stages[stage].first_gate;
  }

  SequenceLayout layout_of(int direction) const { return layout.directed(reverse[direction]); }

  /// The second stage's product over the cells, as a level with those as its input.
  Level over_cells(int direction) const;
};

/// A stage's states for a whole run, each contiguous (layers, B, H) or missing, from a level's row
/// on.
struct States {
  at::Tensor entering{};       ///< The first cells, or the gradient of the last.
  at::Tensor leaving{};        ///< The last cells, or the gradient of the first.
  at::Tensor last_outputs{};   ///< Or their gradient.
  at::Tensor first_cells{};    ///< The backward of a ragged batch needs them too.
  at::Tensor rounded_cells{};  ///< The fused forward also writes the last cells here.
  std::int64_t row = 0;
  std::int64_t first_sequence = 0;
  const Relay* relay = nullptr;  ///< With one, `entering` is a copy, to which the scans add.

  void* of(const at::Tensor& all, int direction) const;
  at::Tensor row_of(const at::Tensor& all, int direction) const {
    return part(all, 0, row + direction, 1);
  }
};

using StageStates = std::array<States, 2>;

struct Wanted {
  bool input = false;  ///< And the histories.
  bool weights = false;
  bool biases = false;
  bool cell_weights = false;
};

struct Grads {
  at::ScalarType input_type;  ///< What the input's should be, where that costs nothing.
  at::Tensor input{};
  PerDirection<at::Tensor> weights{};
  PerDirection<at::Tensor> biases{};
  PerDirection<at::Tensor> histories{};
  PerDirection<at::Tensor> cell_weights{};
  PerDirection<at::Tensor> first_cells{};  ///< The part that comes through a second stage's window.
};

/// Returns the output. In training, the level keeps what backward needs.
at::Tensor forward(Level& level, const StageStates& states, bool training);

void backward(const Level& level, const at::Tensor& output_grad, const StageStates& states,
              const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::direct
