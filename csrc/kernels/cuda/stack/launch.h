// The small and the step path: kernels that run a whole stack in one launch, for calls so small
// that launching is most of their cost.
//
// The work is a list of jobs, in one phase for each stage of each level. job_queue.cuh explains how
// the blocks share them out. In the small path, a job multiplies 64 tokens by the weights of 32
// units, and scans the sums while they are in shared memory.
//
// Take a QuasiLSTM of 2 layers with 64 units, on 4 sequences of 32 steps. Its 128 tokens are 2
// tiles and its units 2 columns, so a stage has 4 jobs, and the kernel has 4 phases of those. A
// sequence that goes on in the next tile passes its cell there through a look-back slot.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/stack/tiling.h"

namespace torchqrnn::kernels::cuda::stack {

/// What all layers share of a stage. States are contiguous (layers, sequences, units).
struct Stage {
  int rule = 0;
  int units = 0;
  int first_gate = 0;
  int output_column = 0;              ///< In a direction's output. Negative if it is not there.
  const void* first_cells = nullptr;  ///< Optional.
  const void* entering = nullptr;     ///< Optional in backward: the last cells' gradient.
  void* leaving = nullptr;            ///< The last cells, or the gradient of the first.
  void* rounded_cells = nullptr;      ///< Optional in forward: the last cells, as an output.
  void* last_outputs = nullptr;       ///< In backward, their optional gradient.
};

/// One direction of a level. Its gates have two sources: the level's input, and for the second
/// stage the first one's cells. Weights and histories are by source, and padded as those are.
struct Layer {
  const void* weights[2] = {};
  const void* histories[2] = {};  ///< Optional (taps − 1, sequences, features), oldest first.
  Mixed biases[2];                ///< They add up, and are not padded.
  void* cells = nullptr;
  const std::uint8_t* masks[2] = {};  ///< Optional, by stage.
  float* checkpoints[2] = {};         ///< In training, as the portable path keeps them.
  void* gates = nullptr;              ///< In training, as the portable path saves them.
  Mixed weight_grads[2];
  Mixed bias_grads[2];
  std::int64_t reverse = 0;
};

struct Level {
  void* input = nullptr;  ///< The output of the level before.
  const std::uint8_t* dropout_mask = nullptr;
  int features = 0;
  int padded_features = 0;
  int window = 0;
  int gate_pitch = 0;
};

/// The job queue's. Both are zero before a launch and after it.
struct Counters {
  unsigned* drawn = nullptr;
  unsigned* finished = nullptr;
};

struct Args {
  Sequences sequences;  ///< In the order of time.
  /// Step t of row b of the batch is row t · step_rows + b · batch_rows of the arrays.
  int step_rows = 0;
  int batch_rows = 0;
  int sequence_count = 0;
  int depth = 0;
  int directions = 0;
  int stage_count = 0;
  int padded_cells = 0;
  int padded_gate_rows = 0;
  int blocks = 0;     ///< How many the whole card has room for.
  unsigned jobs = 0;  ///< Of the whole kernel. The launch counts them.
  double gate_scale = 1;
  double inverse_gate_scale = 1;
  double forget_sign = 1;
  double dropout_scale = 1;
  Tiling tiling;  ///< Not for a single step.
  Counters counters;
  /// Room for `lookback_words()`, through which tiles hand on their cells. Null if none is linked.
  unsigned* lookback = nullptr;
  Stage stages[2];
  Level levels[kMaxLayers + 1];  ///< One more describes the output.
  Layer layers[kMaxLayers];

  /// Of a stage, in each tile.
  TORCHQRNN_INLINE int columns(int stage) const {
    return directions * parts(stages[stage].units, kColumnUnits);
  }
  TORCHQRNN_INLINE int most_scan_jobs() const {
    return tiling.tiles() * std::max(columns(0), columns(1));
  }
  TORCHQRNN_INLINE int lookback_words() const { return most_scan_jobs() * kColumnUnits; }
  TORCHQRNN_INLINE int clearing_jobs() const {
    return lookback != nullptr ? parts(lookback_words(), kClearedWords) : 0;
  }
  int scan_jobs_of_level() const { return tiling.tiles() * (columns(0) + columns(1)); }

  TORCHQRNN_INLINE Source source(int level, int index) const {
    const Level& sizes = levels[level];
    return index == 0
               ? Source{sizes.features, sizes.padded_features, sizes.window, 0, padded_gate_rows}
               : Source{stages[0].units, padded_cells, kCellTaps, stages[1].first_gate,
                        padded_gate_rows - stages[1].first_gate};
  }
};

struct Grads {
  Strided output{};  ///< Optional; `step` is between rows.
  Mixed input{};     ///< Padded as the input is.
  /// Room for the gates' gradients of two levels, or of the only one, with each layer's apart.
  void* gates = nullptr;
  std::int64_t layer_gates = 0;
  float* partial_sums = nullptr;  ///< Room for the most `WeightTiling::sums()`.
  int lowest = 0;                 ///< The last level that needs them.
  int wants_first_cells = 0;
  WeightTiling weights[kMaxLayers + 1]{};  ///< Without tiles where none is wanted.
};

/// Finds the counters that belong to the current device and this stream, or to the graph that is
/// being captured from it. After thousands of those there are none left, and they stay null.
cudaError_t find_counters(int device, cudaStream_t stream, Counters& counters);

/// One step of a few sequences, of any kind, without tensor cores. Nothing is padded.
cudaError_t launch_step(const Args& args, Element element, cudaStream_t stream);

/// How many blocks of the other two kernels the current device has room for, or 0 if the code that
/// it loads for them was compiled for a card before Ampere. They run a turning stage and a gated
/// one, and multiply float32 as TF32.
cudaError_t count_small_blocks(const cudaDeviceProp& card, int& blocks);
cudaError_t launch_forward(const Args& args, Element element, cudaStream_t stream);
cudaError_t launch_backward(const Args& args, const Grads& grads, Element element,
                            cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda::stack
