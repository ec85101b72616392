// The paths that run a level. In each struct here, what a pass may write is what is not const.
#pragma once

#include <ATen/record_function.h>

#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {

/// gates = window(input) · weightᵀ + bias, with its gradients. gemms.cpp has it. A level has one
/// over its input for each group, and with two stages one over the cells for each direction.
struct WindowedGemm {
  SequenceLayout layout;
  std::int64_t window;
  const at::Tensor& input;
  const at::Tensor& history;  ///< Optional, as is the bias.
  const at::Tensor& weight;
  at::Tensor bias;
  bool tf32;

  /// Returns the (tokens, gate rows) matrix. If `gates` is given, it adds to that.
  at::Tensor forward(at::Tensor gates = {}) const;

  /// Returns how many rows `gate_grads` must have. Those beyond the tokens must be zeros.
  std::int64_t gate_grad_rows() const;
  /// True if `weight_grad` need not write the windows out.
  bool weight_grad_reads_input() const;
  at::Tensor weight_grad(const at::Tensor& gate_grads, at::ScalarType dtype) const;

  /// Adds to `input_grad`, or makes it if it is undefined. Returns the gradient of any history.
  at::Tensor add_input_grad(const at::Tensor& gate_grads, at::Tensor& input_grad,
                            at::ScalarType dtype) const;
};

/// What both passes over one level read.
struct LevelPass {
  const Level& level;
  const Operands& operands;
  const StageStates& states;

  WindowedGemm input_gemm(int group) const;
  WindowedGemm cell_gemm(const Activations& activations, int direction) const;
  void describe_bias_terms(kernels::Mixed (&terms)[2], int direction) const;
};

struct Forward : LevelPass {
  Activations& activations;

  /// Each of these returns the level's output. The first takes the path that the plan names.
  at::Tensor run() const;
  at::Tensor portable() const;
  at::Tensor fused() const;
  at::Tensor fused_on_cpu() const;

  /// Adds the GEMM over a direction's cells to the gates of its second stage.
  void add_cell_gemm(int direction, const at::Tensor& gates) const;

  at::Tensor allocate_output() const;
  void allocate_checkpoints() const;

  /// Allocates a direction's `Activations::cells`, and returns them without their padding.
  at::Tensor allocate_cells(int direction) const;

  /// Copies those cells into the output, if the layer is a GRU.
  void output_cells(int direction, const at::Tensor& output) const;
};

struct Backward : LevelPass {
  const Activations& activations;
  const Wanted& wanted;
  Grads& grads;

  /// Each frees the output's gradient before it allocates the input's, to lower peak memory.
  void run(at::Tensor output_grad) const;
  void portable(at::Tensor output_grad) const;
  void fused(at::Tensor output_grad) const;

  /// Returns a matrix for a group's gate gradients, with zeros in its padding.
  at::Tensor allocate_gate_grads(int group) const;

  /// These differentiate the GEMMs through the library, where that is wanted. `gate_grads` are a
  /// group's.
  void find_weight_grads(int group, const at::Tensor& gate_grads) const;
  void add_input_grad(int group, const at::Tensor& gate_grads) const;

  /// Does the work of `find_weight_grads` with the fused path's kernel, for a level of one group.
  void borrow_weight_grads(const at::Tensor& gate_grads) const;

  /// Returns the whole gradient of a first stage's cells, with contiguous and evenly spaced rows.
  at::Tensor find_cell_grads(int direction, const at::Tensor& gate_grads,
                             const at::Tensor& output_grad) const;
};

/// All that one run of either operator holds.
struct Execution {
  explicit Execution(const Call& call);

  const Call& call;
  const PerLevel<Level> levels;
  PerLevel<Operands> operands;
  PerLevel<Activations> activations;
  StageStates states;

  Forward forward(std::size_t depth) {
    return {{levels[depth], operands[depth], states}, activations[depth]};
  }

  /// Gives the levels [first, end) each operand that they lack, in one launch of copies. `input` is
  /// that of level `first`.
  void prepare_operands(std::size_t first, std::size_t end, const at::Tensor& input);

  /// Calls `visit(tensor, shape, dtype)` for each operand and activation that is saved for
  /// backward, in the order in which forward returns them.
  void visit_saved(c10::function_ref<void(at::Tensor&, c10::SymIntArrayRef, at::ScalarType)> visit);
};

/// Returns the gradient of the caller's weight for this stage, out of the padded one of its GEMM.
at::Tensor unpadded_weight_grad(const Level& level, int direction, int stage,
                                const at::Tensor& padded);

/// Casts the tensor and makes it contiguous. It may be undefined.
at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype);

/// Kernels read and write a parameter either in the level's dtype or in float32. The first function
/// chooses the one that is nearest to its own, and the second describes such a tensor.
at::ScalarType mixed_type(const at::Tensor& parameter, const Level& level);
kernels::Mixed mixed(const at::Tensor& tensor);

// Only a build with CUDA has the rest, the two `fused` above, and `borrow_weight_grads`.

#ifdef TORCHQRNN_WITH_SM90
inline constexpr bool kWithHopperKernels = true;
#else
inline constexpr bool kWithHopperKernels = false;
#endif

/// Sets each level's `path` to the one that should be fastest, and its `fits_fused`.
void choose_gpu_paths(const Call& call, PerLevel<Level>& levels, std::optional<Path> forced);

/// Returns how many blocks of the small path fit on a card, or 0 if the build has no code for it.
int small_blocks(at::DeviceIndex device);

/// Runs all levels, with the dropout between them, and returns the output.
at::Tensor forward_in_one_launch(Execution& execution);

/// Runs from the last level down to `lowest`, and finds no gradient for the histories.
/// `output_grad` may be undefined.
void backward_in_one_launch(Execution& execution, const at::Tensor& output_grad,
                            c10::ArrayRef<Wanted> wanted, std::size_t lowest,
                            PerLevel<Grads>& grads);

}  // namespace torchqrnn::ops::levels
