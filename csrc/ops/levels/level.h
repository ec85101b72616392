// One level, as its back ends see it.
#pragma once

#include <array>

#include "kernels/cuda/path.h"
#include "ops/levels/call.h"
#include "ops/levels/relay.h"
#include "ops/levels/views.h"

namespace torchqrnn::ops::levels {

using kernels::cuda::Path;

template <typename Value>
using PerDirection = std::array<Value, 2>;

struct Stage {
  std::int64_t units = 0;
  std::int64_t first_gate = 0;  ///< Among a direction's padded gates.
  PerDirection<at::Tensor> masks{};
  at::Tensor checkpoints{};  ///< Of all directions. Only in training.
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
  SequenceLayout layout{};  ///< In the order of time.
  const Kind* kind = nullptr;
  double gate_scale = 1;
  std::size_t row = 0;  ///< Of its first layer, among the call's.
  int directions = 1;
  PerDirection<bool> reverse{};
  std::int64_t window = 1;
  std::int64_t features = 0;
  std::int64_t gate_rows = 0;         ///< Of one direction, and all stages.
  at::ScalarType dtype = at::kFloat;  ///< Of the products and the output.
  at::ScalarType weight_grad_type = at::kFloat;
  PerStage<Stage> stages{};
  at::Tensor dropout_mask{};              ///< Of the input.
  PerDirection<at::Tensor> conditions{};  ///< In place of biases, if those differ by sequence.

  bool tf32 = false;
  bool can_fuse = false;  ///< Whether the card runs the fused kernel at these sizes, TF32 allowing.
  Path path = Path::Portable;

  // The operands as the products want them: in `dtype`, contiguous, and padded with zeros to whole
  // aligned rows. Directions that read the same taps may form a group, which shares each product.
  std::int64_t alignment = 1;
  std::int64_t padded_features = 0;
  std::int64_t padded_gate_rows = 0;  ///< Each stage's are padded by themselves.
  std::int64_t padded_cells = 0;
  int group_size = 1;
  at::Tensor input{};                  ///< The caller's first two sizes, and the features.
  PerDirection<at::Tensor> weights{};  ///< Per group: (group_size · gate rows, window · features).
  PerDirection<at::Tensor> biases{};   ///< Per group.
  /// The caller's biases, which turning rules and the one-launch kernels read unrounded.
  PerDirection<std::array<at::Tensor, 2>> bias_terms{};
  PerDirection<at::Tensor> histories{};
  PerDirection<Cells> cells{};

  bool keeps_gates = false;
  PerDirection<at::Tensor> gates{};  ///< Per group, if it keeps them.

  bool has_two_stages() const { return kind->stages == 2; }
  bool has_tensor_core_type() const { return tf32 || c10::elementSize(dtype) == 2; }
  bool may_fuse() const { return can_fuse && has_tensor_core_type(); }
  bool is_one_launch() const { return path == Path::Step || path == Path::Small; }
  int last_stage() const { return kind->stages - 1; }
  std::int64_t output_units() const { return stages[last_stage()].units; }
  /// A direction's share of the output. A GRU's has the first stage's cells after the last one's.
  std::int64_t width() const { return kind->output_size({stages[0].units, stages[1].units}); }
  ScanOptions scan_options(int stage) const {
    return {kind->rules[stage], gate_scale, kind->is_lstm};
  }

  /// A stage's rows of the caller's weight.
  std::int64_t rows_of(int stage) const { return kind->rows(stage, stages[stage].units); }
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

using Levels = c10::SmallVector<Level, 3>;

/// With their sizes and masks, and nothing planned or padded yet. It works on symbolic sizes.
Levels checked_levels(const Call& call);

/// A stage's states for a whole call, each contiguous (layers, B, H) or missing, from a level's row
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

using StageStates = PerStage<States>;

struct Wanted {
  bool input = false;  ///< Or the histories, which come with it.
  bool histories = false;
  PerStage<bool> weights{};
  bool biases = false;
  bool cells = false;
};

struct Grads {
  at::ScalarType input_type;  ///< What the input's should be, where that costs nothing.
  at::Tensor input{};
  PerStage<PerDirection<at::Tensor>> weights{};
  PerDirection<at::Tensor> biases{};
  PerDirection<at::Tensor> addends{};  ///< Optional copies of those, for the second biases.
  PerDirection<at::Tensor> histories{};
  PerDirection<at::Tensor> first_cells{};  ///< The part that comes through a second stage's window.
};

/// Of a stage. They differ between the paths.
c10::SymInt count_checkpoints(const Level& level, int stage, const at::Tensor& input);

void allocate_checkpoints(Level& level, const at::Tensor& input);

/// Returns the output. In training, the level keeps what backward needs.
at::Tensor forward(Level& level, const StageStates& states, bool training);

/// It lets go of the output's gradient before it makes the input's.
void backward(const Level& level, at::Tensor output_grad, const StageStates& states,
              const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::levels
