// A block's tile: where it lies in its weight, and its shared memory.
#pragma once

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/wgrad/launch.h"

namespace torchqrnn::kernels::cuda::sm90::wgrad {

inline constexpr int kBuffers = 4;

/// A warp of the loader gathers a panel of each slab: one line of features, for 32 tokens.
inline constexpr int kPanelLines = 32;

template <typename T>
struct TileMemory {
  static constexpr int kLineElements = kLineBytes / sizeof(T);
  static constexpr int kTokens = slab_tokens(sizeof(T));
  static constexpr int kGateLines = kTileGates / kLineElements;
  static constexpr int kFeatureLines = kTileFeatures / kLineElements;

  struct Slab {
    uint4 gate_grads[kGateLines][kTokens][kLineChunks];
    uint4 windows[kGroupWarps][kPanelLines][kLineChunks];
  };

  union {
    Slab slabs[kBuffers];
    /// The results leave through here, as whole rows. The padding spreads them over the banks.
    alignas(16) float sums[kTileGates][kTileFeatures + 4];
  };
  Barrier filled[kBuffers];
  Barrier transposed[kBuffers];
  Barrier emptied[kBuffers];

  static __device__ __forceinline__ TileMemory& get() {
    extern __shared__ __align__(1024) std::uint8_t block_memory[];
    return *reinterpret_cast<TileMemory*>(block_memory);
  }
};

/// Where a block's tile lies in its weight.
template <typename T>
class Tile {
  using Memory = TileMemory<T>;

 public:
  int weight = 0;
  int first_gate;

  __device__ __forceinline__ explicit Tile(const WeightGradArgs& args) : args_(args) {
    while (weight + 1 < args.count && blockIdx.x >= args.of[weight + 1].first_tile) {
      ++weight;
    }
    const int own = blockIdx.x - grad().first_tile;
    first_gate = own / grad().feature_tiles * kTileGates;
    first_line_ = own % grad().feature_tiles * Memory::kFeatureLines;
  }

  __device__ __forceinline__ const WeightGrad& grad() const { return args_.of[weight]; }

  /// What a column of the tile is. Each tap starts a new line, so not every column exists.
  struct Column {
    int tap;
    int feature;
    bool exists;
  };

  __device__ __forceinline__ Column column(int index) const {
    const Window& window = grad().window;
    const int tap_lines = (window.features + Memory::kLineElements - 1) / Memory::kLineElements;
    const int line = first_line_ + index / Memory::kLineElements;
    const int feature = line % tap_lines * Memory::kLineElements + index % Memory::kLineElements;
    return {line / tap_lines, feature, line / tap_lines < window.taps && feature < window.features};
  }

 private:
  const WeightGradArgs& args_;
  int first_line_;
};

}  // namespace torchqrnn::kernels::cuda::sm90::wgrad
