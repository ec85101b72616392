// How the kernels for small stacks cut up their work.
//
// The sequences lie end to end in the order of their scan, and a token is a place in that row. A
// block takes a group of sequences and a column of units, and each of its warps 32 tokens at a
// time.
#pragma once

#include <algorithm>

#include "kernels/args.h"
#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda::stack {

inline constexpr int kMaxLayers = 8;
inline constexpr int kWarp = 32;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kColumnUnits = 16;

/// All blocks must run at once, and so many fit any multiprocessor.
inline constexpr int kResidentBlocks = 3;

TORCHQRNN_INLINE constexpr int parts(int count, int size) {
  return (count + size - 1) / size;
}

struct Tiling {
  int span = 0;  ///< A sequence's tokens, up to whole checkpoints. 0 in a ragged batch.
  int tokens = 0;
  int group_sequences = 0;
  int groups = 0;
};

/// A group fills a block, unless that would leave multiprocessors without a job.
inline Tiling tile_batch(const BatchSizes& batch, std::int64_t units, int directions,
                         int multiprocessors) {
  const std::int64_t columns = directions * ceil_div(units, kColumnUnits);
  const std::int64_t span =
      batch.is_ragged ? 0 : ceil_div(batch.steps, kCheckpointSteps) * kCheckpointSteps;
  const std::int64_t tokens = batch.is_ragged ? batch.steps : span * batch.sequences;
  const std::int64_t group = std::clamp<std::int64_t>(
      kThreads * batch.sequences / tokens, 1, ceil_div(batch.sequences * columns, multiprocessors));
  return {static_cast<int>(span), static_cast<int>(tokens), static_cast<int>(group),
          static_cast<int>(ceil_div(batch.sequences, group))};
}

/// The sizes of something that the gates read, and of its weight.
struct Source {
  int features;
  int padded_features;
  int taps;
  int first_gate;
  int gate_rows;  ///< With their padding.

  TORCHQRNN_INLINE int depth() const { return taps * padded_features; }

  /// A warp sums 32 rows of a weight's gradient for 32 features of one tap.
  TORCHQRNN_INLINE int weight_tiles() const {
    return parts(gate_rows, kWarp) * taps * parts(features, kWarp);
  }
};

/// The tokens are split among several warps, whose sums are then added in order.
struct WeightTiling {
  /// Each lane's 32 sums and 4 of the bias, in fours.
  static constexpr int kVectors = 9;

  int tiles;  ///< Of all directions.
  int split_tokens;
  int splits;

  std::int64_t sums() const { return std::int64_t{tiles} * splits * kVectors * 4 * kWarp; }
};

TORCHQRNN_INLINE WeightTiling tile_weights(const Source& input, const Source& cells, int directions,
                                           const Tiling& tiling, int multiprocessors) {
  constexpr int kMostSplits = 64;
  const int tiles = directions * (input.weight_tiles() + cells.weight_tiles());
  const int fitting = multiprocessors * kResidentBlocks * kWarps / tiles;
  const int split_tokens =
      parts(tiling.tokens, std::max(std::min(fitting, +kMostSplits), 1) * kWarp) * kWarp;
  return {tiles, split_tokens, parts(tiling.tokens, split_tokens)};
}

}  // namespace torchqrnn::kernels::cuda::stack
