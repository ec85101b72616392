// The gradients of a level's weights and biases, from those of its gates.
#pragma once

#include "kernels/cuda/stack/gemm.cuh"
#include "kernels/cuda/stack/layer.cuh"
#include "kernels/cuda/stack/token.cuh"

namespace torchqrnn::kernels::cuda::stack {

/// A layer's (rows, padded gate rows). Levels alternate between two buffers.
template <typename T>
__device__ __forceinline__ T* gate_grads(const Args& args, const Grads& grads, int level,
                                         int direction) {
  return static_cast<T*>(grads.gates) +
         ((level & 1) * args.directions + direction) * grads.layer_gates;
}

struct WeightTile {
  int direction;
  int source;
  Source sizes;
  int row;  ///< Among the weight's.
  int feature;
  int lag;

  __device__ __forceinline__ WeightTile(const Args& args, int level, unsigned tile) {
    const unsigned of_input = args.source(level, 0).weight_tiles();
    const unsigned of_layer = of_input + args.source(level, 1).weight_tiles();
    direction = tile >= of_layer ? 1 : 0;
    tile -= direction * of_layer;
    source = tile >= of_input ? 1 : 0;
    tile -= source * of_input;
    sizes = args.source(level, source);
    const unsigned down = parts(sizes.gate_rows, kTile);
    const unsigned across = parts(sizes.features, kTile);
    row = tile % down * kTile;
    feature = tile / down % across * kTile;
    lag = tile / down / across;
  }

  __device__ __forceinline__ bool has_bias() const { return source + feature + lag == 0; }
};

/// Sums a tile over one split of the tokens.
template <typename T>
__device__ __forceinline__ void sum_split(const Args& args, const Grads& grads, int level,
                                          const WeightTiling& tiling, unsigned job) {
  const WeightTile tile(args, level, job % tiling.tiles);
  const Layer& layer = args.layers[level * args.directions + tile.direction];
  const T* gates =
      gate_grads<T>(args, grads, level, tile.direction) + tile.sizes.first_gate + tile.row;
  const int begin = job / tiling.tiles * tiling.split_tokens;
  const int end = min(begin + tiling.split_tokens, args.tiling.tokens);
  auto* const lines = reinterpret_cast<Lanes<const T*, 2>*>(ring() + kRingBytes);
  BlockGemm<T, kTile, false, false> gemm(tile.has_bias());
#pragma unroll 1
  for (int first = begin; first < end; first += kThreads) {
    const Token token = Token::at(args, first + threadIdx.x, false);
    const T* grad_row =
        token.holds(token.time) ? gates + token.row(token.time) * args.padded_gate_rows : nullptr;
    const T* tap = token.tap<T>(level, layer, tile.source, tile.lag);
    __syncthreads();
    lines[threadIdx.x] = {grad_row, tap};
    const auto* slab = lines;
    gemm.add(parts(min(end - first, kThreads), kSlabTerms<T>), [&](auto left, auto right) {
      const auto [rows, features] = slab[left.line()].of;
      left.fill(rows, rows != nullptr ? tile.sizes.gate_rows - tile.row : 0);
      right.fill(features + tile.feature,
                 features != nullptr ? tile.sizes.features - tile.feature : 0);
      slab += kSlabTerms<T>;
    });
  }
  gemm.store(grads.partial_sums + job * WeightTiling::kTileSums, WeightTiling::kPitch);
}

/// A padded row of a layer's gates among the caller's, or −1.
__device__ __forceinline__ int unpadded_row(const Args& args, int padded) {
  const int stage = padded >= args.stages[1].first_gate ? 1 : 0;
  const int row = padded - args.stages[stage].first_gate;
  return row < 2 * args.stages[stage].units ? stage * 2 * args.stages[0].units + row : -1;
}

template <typename T>
__device__ __forceinline__ void store_bias_grad(const Args& args, const Layer& layer, int row,
                                                float sum) {
  const int units = args.stages[0].units;
  const int turn = row - gate_row<TurningPooling>(1, 1, units);
  sum = turn >= 0 && row < 2 * units ? bias_grad<TurningPooling>(1, 2 * turn + 1, sum) : sum;
  for (const Mixed& target : layer.bias_grads) {
    if (target.data != nullptr) {
      write<T>(target, row, sum);
    }
  }
}

/// A thread adds up the splits of four features of a tile's row, or of its bias.
inline constexpr int kRowVectors = kTile / 4 + 1;

TORCHQRNN_INLINE int adding_jobs(const WeightTiling& tiling) {
  return parts(tiling.tiles * kTile * kRowVectors, kThreads);
}

template <typename T>
__device__ __forceinline__ void add_splits(const Args& args, const Grads& grads, int level,
                                           const WeightTiling& tiling, unsigned job) {
  constexpr int kAtOnce = 16;
  const unsigned vector = job * kThreads + threadIdx.x;
  const int column = vector % kRowVectors * 4;
  const int line = vector / kRowVectors;
  const WeightTile tile(args, level, line / kTile);
  const Source& sizes = tile.sizes;
  const int row = unpadded_row(args, sizes.first_gate + tile.row + line % kTile);
  const int feature = tile.feature + column;
  if (line / kTile >= tiling.tiles || row < 0 ||
      !(column < kTile ? feature < sizes.features : tile.has_bias())) {
    return;
  }
  const float* split = grads.partial_sums + line * WeightTiling::kPitch + column;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < tiling.splits; first += kAtOnce) {
    Packed<float, 4> terms[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, split += tiling.tiles * WeightTiling::kTileSums) {
      terms[i] = Packed<float, 4>::load<Load::Written>(split, first + i < tiling.splits);
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      sums[i % 4] += terms[i / 4][i % 4];
    }
  }
  const Layer& layer = args.layers[level * args.directions + tile.direction];
  if (column == kTile) {
    return store_bias_grad<T>(args, layer, row, sums[0]);
  }
  const int token_row = row - tile.source * 2 * args.stages[0].units;
  const Mixed& target = layer.weight_grads[tile.source];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (feature + i < sizes.features && target.data != nullptr) {
      write<T>(target, (token_row * sizes.taps + tile.lag) * sizes.features + feature + i, sums[i]);
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::stack
