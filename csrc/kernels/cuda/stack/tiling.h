// How the kernels for small stacks cut up their work.
//
// The sequences lie end to end in the order of their scan, and a token is a place in that row. A
// scan's job is a tile of tokens for a column of units.
#pragma once

#include <algorithm>

#include "kernels/args.h"
#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda::stack {

inline constexpr int kMaxLayers = 8;
inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;
inline constexpr int kTile = 64;
inline constexpr int kColumnUnits = 32;

/// How many look-back slots' words one job empties, before the first scan.
inline constexpr int kClearedWords = 16 * kThreads;

/// The registers allow this many blocks on a multiprocessor.
inline constexpr int kResidentBlocks = 2;

/// Shared memory: a ring of slabs for the GEMMs, and what the threads tell each other.
inline constexpr int kSlabBytes = 128;
inline constexpr int kSlabs = 4;
inline constexpr int kOperandBytes = kTile * (kSlabBytes + 16);
inline constexpr int kRingBytes = 2 * kSlabs * kOperandBytes;
inline constexpr int kExchangeBytes = 10 << 10;
inline constexpr int kSharedBytes = kRingBytes + kExchangeBytes;

TORCHQRNN_INLINE constexpr int parts(unsigned count, unsigned size) {
  return static_cast<int>((count + size - 1) / size);
}

struct Tiling {
  int span = 0;  ///< A sequence's tokens, up to whole checkpoints. 0 in a ragged batch.
  int tokens = 0;

  TORCHQRNN_INLINE int tiles() const { return parts(tokens, kTile); }

  /// Whether a sequence may run on into this tile, from the one before.
  TORCHQRNN_INLINE bool is_linked(unsigned tile) const {
    return tile > 0 && tile * kTile < static_cast<unsigned>(tokens) &&
           (span == 0 || tile * kTile % span != 0);
  }
};

inline Tiling tile_batch(const BatchSizes& batch) {
  const std::int64_t span =
      batch.is_ragged ? 0 : ceil_div(batch.steps, kCheckpointSteps) * kCheckpointSteps;
  return {static_cast<int>(span),
          static_cast<int>(batch.is_ragged ? batch.steps : span * batch.sequences)};
}

/// The sizes of something that the gates read, and of its weight.
struct Source {
  int features;
  int padded_features;
  int taps;
  int first_gate;
  int gate_rows;  ///< With their padding.

  TORCHQRNN_INLINE int depth() const { return taps * padded_features; }

  /// Of the GEMM's depth. Each is within one tap.
  TORCHQRNN_INLINE int slabs(int terms) const { return taps * parts(padded_features, terms); }

  /// Of the weight's gradient. Each is within one tap.
  TORCHQRNN_INLINE int weight_tiles() const {
    return parts(gate_rows, kTile) * taps * parts(features, kTile);
  }
};

/// The tokens are split among several blocks, whose sums are then added in order.
struct WeightTiling {
  static constexpr int kPitch = kTile + 8;  ///< The bias comes after the features.
  static constexpr int kTileSums = kTile * kPitch;

  int tiles = 0;  ///< Of all directions.
  int split_tokens = 0;
  int splits = 0;

  std::int64_t sums() const { return std::int64_t{tiles} * splits * kTileSums; }
};

inline WeightTiling tile_weights(int tiles, const Tiling& tiling, int blocks) {
  constexpr int kMostSplits = 64;
  const int split_tokens =
      parts(tiling.tokens, std::clamp(blocks / tiles, 1, kMostSplits) * kTile) * kTile;
  return {tiles, split_tokens, parts(tiling.tokens, split_tokens)};
}

}  // namespace torchqrnn::kernels::cuda::stack
