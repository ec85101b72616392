// The data of one level, in four parts:
//
//   Shape        is fixed by the call's sizes and options.       call.cpp builds it.
//   Plan         is how we choose to run it: path and padding.   plan.cpp builds it.
//   Operands     are the caller's tensors, as the plan needs.    operands.cpp fills them.
//   Activations  are what forward computes for backward.         The paths write them.
//
// A `Level` is a shape and a plan. Everything else only reads it.
#pragma once

#include "kernels/cuda/path.h"
#include "ops/levels/call.h"

namespace torchqrnn::ops::levels {

using kernels::cuda::Path;

template <typename Value>
using PerDirection = std::array<Value, 2>;

template <typename Value>
using PerLevel = c10::SmallVector<Value, 3>;

struct Shape {
  SequenceLayout layout{};  ///< It is in the order of time, whatever the directions are.
  const Kind* kind = nullptr;
  double gate_scale = 1;
  std::size_t first_layer = 0;  ///< Its position among the call's layers.
  int directions = 1;
  PerDirection<bool> reverse{};
  std::int64_t window = 1;
  std::int64_t features = 0;
  PerStage<std::int64_t> units{};
  at::ScalarType dtype = at::kFloat;  ///< The dtype of the GEMMs and of the output.
  at::ScalarType weight_grad_type = at::kFloat;

  std::size_t layer(int direction) const { return first_layer + direction; }
  SequenceLayout layout_of(int direction) const { return layout.directed(reverse[direction]); }
  bool has_two_stages() const { return kind->stages == 2; }
  int last_stage() const { return kind->stages - 1; }
  /// Counts the taps of the window over the input, and of a second stage's window over the cells.
  std::int64_t taps() const { return window + last_stage() * kCellTaps; }
  at::ScalarType cell_type() const { return at::toOpMathType(dtype); }

  /// The caller's first weight has each stage's rows, one stage after the other.
  std::int64_t rows_of(int stage) const { return kind->rows(stage, units[stage]); }
  std::int64_t first_row_of(int stage) const { return stage * rows_of(0); }
  std::int64_t gate_rows() const { return rows_of(0) + rows_of(1); }

  /// Returns the features of one direction's output. A GRU's has the first stage's cells too.
  std::int64_t width() const { return kind->output_size(units); }

  ScanOptions scan_options(int stage) const {
    return {kind->rules[stage], gate_scale, kind->is_lstm};
  }
};

struct Plan {
  Path path = Path::Portable;
  bool training = false;
  bool saves_gate_matrix = false;  ///< The fused path saves its gates with its checkpoints instead.
  bool tf32 = false;
  bool fits_fused = false;  ///< The card runs the fused kernel at these sizes, if the dtype allows.
  /// The portable path takes the fused one's kernel for the gradients of the weights.
  bool borrows_weight_grads = false;

  // The GEMMs' sizes are padded with zeros to whole aligned rows, each stage's gates by themselves.
  std::int64_t alignment = 1;
  std::int64_t padded_features = 0;
  std::int64_t padded_cells = 0;
  std::int64_t padded_gate_rows = 0;
  PerStage<std::int64_t> stage_offsets{};  ///< Where each stage starts among those padded rows.

  /// Two directions that read the same windows may form a group, which shares one GEMM.
  int group_size = 1;
};

struct Level : Shape, Plan {
  bool has_tensor_core_type() const { return tf32 || c10::elementSize(dtype) == 2; }
  bool may_fuse() const { return fits_fused && has_tensor_core_type(); }
  bool pads_weight_columns() const {
    return padded_features != features || (has_two_stages() && padded_cells != units[0]);
  }
  bool is_one_launch() const { return path == Path::Step || path == Path::Small; }

  /// True if the kernel reads the caller's two biases, so that no operand need hold their sum.
  bool adds_biases() const { return is_one_launch() || path == Path::FusedCpu; }

  int groups() const { return directions / group_size; }
  int group_of(int direction) const { return direction / group_size; }
  std::int64_t group_gate_rows() const { return group_size * padded_gate_rows; }

  /// Returns where a direction's stage starts among its group's gates.
  std::int64_t first_gate(int direction, int stage = 0) const {
    return direction % group_size * padded_gate_rows + stage_offsets[stage];
  }

  /// Returns a direction's columns of its group's gates, or of their gradients, from this stage on.
  at::Tensor gates_from(const at::Tensor& of_group, int direction, int stage) const {
    return subview(of_group, 1, first_gate(direction, stage),
                   padded_gate_rows - stage_offsets[stage]);
  }

  /// Returns the part of the level's output, or of its gradient, that holds a stage's cells.
  at::Tensor output_part(const at::Tensor& output, int direction, int stage) const {
    return subview(output, 2, direction * width() + (stage == last_stage() ? 0 : units[1]),
                   units[stage]);
  }

  /// Returns the length of a stage's checkpoints, for all directions. It depends on the path.
  c10::SymInt checkpoint_count(int stage, const at::Tensor& input) const;
};

/// All tensors here are contiguous. Those of the GEMMs are padded, and have the level's dtype. Each
/// is the caller's own if that fits, and otherwise a copy.
struct Operands {
  at::Tensor input{};                  ///< It has the caller's first two sizes, and the features.
  PerDirection<at::Tensor> weights{};  ///< For each group, (gate rows, window · features).
  PerDirection<at::Tensor> biases{};   ///< For each group, the sum of the caller's.
  PerDirection<at::Tensor> cell_weights{};  ///< A second stage's, over the first one's cells.
  PerStage<PerDirection<at::Tensor>> coefficients{};  ///< If the weights are int8.
  PerDirection<at::Tensor> histories{};
  /// The caller's biases, which turning rules and some kernels read unrounded.
  PerDirection<std::array<at::Tensor, 2>> bias_terms{};
  PerStage<PerDirection<at::Tensor>> zoneout_masks{};
  at::Tensor dropout_mask{};  ///< For the input.

  std::int64_t tokens() const { return input.size(0) * input.size(1); }
};

struct Activations {
  PerDirection<at::Tensor> gates{};  ///< For each group, if the plan saves them.
  /// The first of two stages leaves its cells here, padded, for the second one's GEMM.
  PerDirection<at::Tensor> cells{};
  PerDirection<at::Tensor> first_cells{};  ///< Optional: the history of that GEMM's window.
  PerStage<at::Tensor> checkpoints{};      ///< Every 16th step's cells, and the fused path's gates.
};

/// One stage's states, for all the layers of a call. Each is contiguous (layers, B, units), or
/// undefined. The scans of either pass read `entering` and write `leaving`.
struct States {
  at::Tensor entering{};         ///< The first cells, or the gradient of the last.
  at::Tensor leaving{};          ///< The last cells, or the gradient of the first.
  at::Tensor last_outputs{};     ///< In backward, their gradient.
  at::Tensor first_cells{};      ///< The backward of a ragged batch needs them too.
  at::Tensor rounded_cells{};    ///< The last cells once more, in the level's dtype.
  const Relay* relay = nullptr;  ///< With a relay, `entering` is a copy to which the scans add.

  /// Returns the address of a layer's rows in one of these tensors, or null if that is undefined.
  void* address_in(const at::Tensor& all, std::size_t layer) const {
    return all.defined() ? address(all, layer * all.size(1) * all.size(2)) : nullptr;
  }
};

using StageStates = PerStage<States>;

/// Which of a level's gradients backward must compute.
struct Wanted {
  bool input = false;  ///< The histories' gradients come with the input's, so they set this too.
  bool histories = false;
  PerStage<bool> weights{};
  bool biases = false;
  bool cells = false;

  bool any_weight() const { return weights[0] || weights[1]; }
};

struct Grads {
  at::ScalarType input_type;  ///< The dtype that `input` should get, where that costs nothing.
  at::Tensor input{};         ///< A padded (tokens, features) matrix.
  PerStage<PerDirection<at::Tensor>> weights{};
  PerDirection<at::Tensor> biases{};
  PerDirection<at::Tensor> second_biases{};  ///< Optional copies of `biases`.
  PerDirection<at::Tensor> histories{};
  PerDirection<at::Tensor> first_cells{};  ///< The part that comes through a second stage's window.
};

/// Checks the call, and returns each level's shape. It works on symbolic sizes.
PerLevel<Shape> checked_shapes(const Call& call);

/// Checks the call, and plans each level. A level takes its fastest path, unless the call's `plan`
/// has fixed what it must save.
PerLevel<Level> plan_levels(const Call& call, bool training);

}  // namespace torchqrnn::ops::levels
