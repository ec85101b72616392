// The fused path: one Hopper kernel does a stage's window, GEMM, activations and scan.
//
// The kernel is a persistent, warp-specialised GEMM with the scan as its epilogue. A job multiplies
// the weights of 64 units, for all their gates, by a tile of 128 tokens. One warp group loads, and
// two consumers play ping-pong: one runs its main loop while the other runs its epilogue. The
// tokens are ordered so that a thread's accumulators hold every gate of two units for two runs of
// 16 consecutive steps. So it scans in registers, and in inference the gates never reach memory.
//
// Take 2 sequences of 100 steps, with 64 units. Each sequence is cut into 7 segments of 16 steps,
// and the 14 segments fill two tiles of 8. Tile 0 has all of sequence 0 and the first segment of
// sequence 1. It posts the cells that leave that segment in look-back slots, where the epilogue of
// tile 1 waits for them.
//
// In training, forward saves the gates. Backward is the same kernel with another epilogue, which
// writes the gates' gradients; see backward_epilogue.cuh. wgrad/launch.h turns those into the
// gradients of the weights, and cuBLASLt into that of the input.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/sm90/tiling.h"

namespace torchqrnn::kernels::cuda::sm90 {

/// A row for each step of the batch, in the order in which the caller stores them.
struct Rows {
  void* data = nullptr;
  int pitch = 0;       ///< In elements.
  int is_aligned = 0;  ///< Whether the units of each row and gate are whole chunks of 16 bytes.
};

inline constexpr int kSources = 2;

/// The arrays behind a `Window`. Each row is aligned to 16 bytes.
struct Source {
  const void* steps = nullptr;
  const void* history_end = nullptr;  ///< Of an optional (taps − 1, sequences, features).
  const void* weight = nullptr;       ///< (gates · units, taps · features)
  int step_bytes = 0;                 ///< From one row of the first two to the next.
  int weight_bytes = 0;               ///< The same for the weight.
};

/// States are contiguous (sequences, units), and cells are float32.
struct Direction {
  Source sources[kSources];
  const void* bias = nullptr;          ///< Optional.
  Mixed terms[2];                      ///< What it is the rounded sum of, for `constants_of`.
  const std::uint8_t* mask = nullptr;  ///< Optional (rows, cells); zero stops a cell for a step.
  const float* carry_in = nullptr;     ///< Optional: the first cell, or the last one's gradient.
  float* carry_out = nullptr;          ///< The last cell, or the first one's gradient.
  void* rounded_cell = nullptr;  ///< Optional in forward: the last cell once more, as an output.
  void* last_output = nullptr;   ///< In backward, its optional gradient.
  Rows output;                   ///< In backward, its gradient.
  Rows gate_grads;               ///< Backward only: the gates side by side.
  Rows bias_grads;               ///< Backward only: a row of float32 sums for each tile.
  std::int64_t reverse = 0;
};

struct LayerArgs {
  Sequences sequences;  ///< In the order of time.
  /// Step t of row b of the batch is row t · step_rows + b · batch_rows of the arrays.
  int step_rows = 0;
  int batch_rows = 0;
  Window windows[kSources];  ///< Only a second stage has taps in the second.
  int lines = 0;             ///< Of both.
  int units = 0;
  float gate_scale = 1;
  float inverse_gate_scale = 1;
  float forget_sign = 1;
  int multiprocessors = 0;
  float* saved = nullptr;            ///< Optional in forward. See `count_saved_floats`.
  std::int32_t* tables = nullptr;    ///< Both stages share them.
  std::int32_t* progress = nullptr;  ///< This launch's ticket counter and look-back slots.
  Tiling tiling;
  Direction directions[kMaxDirections];

  TORCHQRNN_INLINE int taps() const { return windows[0].taps + windows[1].taps; }
};

/// Prepares a pass over a level, from the arguments of its last stage's forward. It fills the
/// tables, and sets this many words of progress.
///
/// `window_rows` is optional. It is a (directions, taps, rows) table of the row that each stored
/// row reads at each tap, which `Tables::sources` has in the order of the scan.
cudaError_t launch_tables(const LayerArgs& args, std::int64_t progress_words,
                          std::int32_t* window_rows, cudaStream_t stream);

/// Float32 is multiplied as TF32: the weights are rounded to it, and the input is truncated.
cudaError_t launch_forward(const LayerArgs& args, const Rule& rule, Element element,
                           cudaStream_t stream);

/// With a window, the stage is a first one. Its source is then the gradient of the second stage's
/// gates, with the transpose of that stage's weight.
cudaError_t launch_backward(const LayerArgs& args, const Rule& rule, Element element,
                            cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda::sm90
