// The gradients of all of a level's weights, in one launch: gate gradientsᵀ · windows, summed over
// the tokens.
//
// A block takes a tile of 256 gates by 128 window features, for one split of the tokens. The blocks
// of a split run together and move through its tokens at the same pace, so memory serves each row
// once and L2 serves the rest. The windows are gathered by a table of rows, and never written out.
// A second kernel adds the splits up in a fixed order.
//
// Take 192 features and 192 units in TF32, with two stages. The first weight's gradient is 768 by
// 192, which is 3 × 2 tiles, and the second's is 384 by 2 · 192, or 2 × 3. On 132 multiprocessors,
// those 12 tiles get 11 splits.
#pragma once

#include <algorithm>

#include "kernels/cuda/sm90/launch.h"

namespace torchqrnn::kernels::cuda::sm90::wgrad {

inline constexpr int kTileGates = 256;
inline constexpr int kTileFeatures = 128;

/// A slab is the tokens that one iteration of the main loop multiplies: 32 in TF32, and 64 in half
/// precision. Other GEMMs call it a K-block.
TORCHQRNN_INLINE constexpr int slab_tokens(int element_bytes) {
  return kLineBytes / element_bytes;
}

/// The gradient of one weight of one direction.
struct WeightGrad {
  const void* gate_grads = nullptr;  ///< A row for each token, padded as the weight's rows are.
  Source source;                     ///< Its weight is not read.
  const std::int32_t* window_rows = nullptr;  ///< (taps, tokens); see `launch_tables`.
  Mixed target;                               ///< Contiguous, and without any padding.
  std::int64_t first_weight = 0;              ///< Where it starts in a row of the partial sums.
  Window window;                              ///< Without its padding.
  int gate_bytes = 0;                         ///< From one row of `gate_grads` to the next.
  int gates = 0;                              ///< With the gap, but without padding at the end.
  int gap_begin = 0;                          ///< The padding that lies between two stages.
  int gap_end = 0;
  int feature_tiles = 0;
  int first_tile = 0;

  TORCHQRNN_INLINE std::int64_t weights() const {
    return std::int64_t{gates - (gap_end - gap_begin)} * window.taps * window.features;
  }
};

struct WeightGradArgs {
  WeightGrad of[kMaxDirections * kSources]{};
  float* partial_sums = nullptr;  ///< (splits, weights), if there are several splits.
  std::int64_t weights = 0;
  int count = 0;
  int tokens = 0;
  int history_rows = 0;  ///< For each lag.
  int tiles = 0;
  int splits = 0;
  int split_slabs = 0;

  void add(WeightGrad grad, int element_bytes) {
    grad.feature_tiles = static_cast<int>(
        ceil_div(grad.window.lines(element_bytes), kTileFeatures * element_bytes / kLineBytes));
    grad.first_tile = tiles;
    grad.first_weight = weights;
    weights += grad.weights();
    tiles += grad.feature_tiles * static_cast<int>(ceil_div(grad.gates, kTileGates));
    of[count++] = grad;
  }

  /// Chooses the splits that end soonest. Each block has a cost beyond its slabs, which grows if
  /// its sums must go through memory.
  void split(int element_bytes, int multiprocessors) {
    constexpr int kBlockSlabs = 8;
    constexpr int kSplitSlabs = 14;
    constexpr int kMostWaves = 4;
    const std::int64_t slabs = ceil_div(tokens, slab_tokens(element_bytes));
    std::int64_t best = std::numeric_limits<std::int64_t>::max();
    for (int waves = 0; waves <= kMostWaves; ++waves) {
      const std::int64_t each = ceil_div(slabs, std::max(waves * multiprocessors / tiles, 1));
      const std::int64_t parts = ceil_div(slabs, each);
      const std::int64_t time = ceil_div(parts * tiles, multiprocessors) *
                                (each + kBlockSlabs + (parts > 1 ? kSplitSlabs : 0));
      if (time < best) {
        best = time;
        splits = static_cast<int>(parts);
        split_slabs = static_cast<int>(each);
      }
    }
  }
};

cudaError_t launch(const WeightGradArgs& args, Element element, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda::sm90::wgrad
