// The gradients of a level's weights and biases, from those of its gates.
#pragma once

#include "kernels/cuda/stack/layer.cuh"
#include "kernels/cuda/stack/products.cuh"
#include "kernels/cuda/stack/token.cuh"

namespace torchqrnn::kernels::cuda::stack {

/// A layer's (rows, padded gate rows). Levels take turns with two places for them.
template <typename T>
__device__ __forceinline__ T* gate_grads(const Args& args, const Grads& grads, int level,
                                         int direction) {
  const std::int64_t size = args.sequences.steps * args.sequences.batch * args.padded_gate_rows;
  return static_cast<T*>(grads.gates) + (level % 2 * args.directions + direction) * size;
}

/// Quad g holds its rows 4g to 4g + 3, and its lane q their features 8q to 8q + 7.
struct WeightTile {
  int direction;
  int source;
  Source sizes;
  int row;  ///< The quad's first, among the weight's.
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
    const unsigned down = parts(sizes.gate_rows, kWarp);
    const unsigned across = parts(sizes.features, kWarp);
    row = tile % down * kWarp + 4 * quad();
    feature = tile / down % across * kWarp;
    lag = tile / down / across;
  }
};

__device__ __forceinline__ float4* partial_sums(const Grads& grads, int job, int vector) {
  return reinterpret_cast<float4*>(grads.partial_sums) +
         (std::int64_t{job} * WeightTiling::kVectors + vector) * kWarp + lane();
}

/// Sums a tile over one split of the tokens.
template <typename T>
__device__ __forceinline__ void sum_split(const Args& args, const Grads& grads, int level,
                                          const WeightTiling& tiling, unsigned job) {
  using Four = Packed<T, 4>;
  const WeightTile tile(args, level, job % tiling.tiles);
  const Layer& layer = args.layers[level * args.directions + tile.direction];
  const T* gates =
      gate_grads<T>(args, grads, level, tile.direction) + tile.sizes.first_gate + tile.row;
  const int feature = tile.feature + 4 * quad();
  const int begin = job / tiling.tiles * tiling.split_tokens;
  const int end = min(begin + tiling.split_tokens, args.tiling.tokens);
  Sums sums[2] = {};
  float bias[4] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kWarp) {
    const Token token = Token::at(args, first + lane(), first + lane() < end, false);
    const int own_row = token.holds(token.time) ? token.row(token.time) : -1;
    const T* own_tap = token.tap<T>(level, layer, tile.source, tile.lag);
    Four rows[kSteps];
    Four taps[kSteps];
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const std::int64_t row = __shfl_sync(~0U, own_row, quad_lane() * kSteps + s);
      const T* tap = from_lane(own_tap, quad_lane() * kSteps + s);
      rows[s] = Four::template load<Load::Written>(gates + row * args.padded_gate_rows,
                                                   row >= 0 && tile.row < tile.sizes.gate_rows);
      taps[s] = Four::load(tap + feature, tap != nullptr && feature < tile.sizes.features);
    }
#pragma unroll
    for (int s = 0; s < kSteps; s += 2) {
      const auto terms = [&](const Four(&all)[kSteps], int i) {
        return Terms<T>(all[s][i], all[s + 1][i]);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        multiply(sums[0].tiles[i], terms(rows, 0), terms(rows, 1), terms(taps, i));
        multiply(sums[1].tiles[i], terms(rows, 2), terms(rows, 3), terms(taps, i));
        bias[i] += rows[s][i] + rows[s + 1][i];
      }
    }
  }
#pragma unroll
  for (int vector = 0; vector < WeightTiling::kVectors - 1; ++vector) {
    const auto& tiles = sums[vector / 4].tiles;
    const int i = vector % 4;
    *partial_sums(grads, job, vector) = {tiles[0][i], tiles[1][i], tiles[2][i], tiles[3][i]};
  }
#pragma unroll
  for (float& sum : bias) {
    sum += __shfl_xor_sync(~0U, sum, 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
  }
  *partial_sums(grads, job, WeightTiling::kVectors - 1) = {bias[0], bias[1], bias[2], bias[3]};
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
    if (row >= 0 && target.data != nullptr) {
      write<T>(target, row, sum);
    }
  }
}

/// Adds up the splits of one vector of a tile.
template <typename T>
__device__ __forceinline__ void add_splits(const Args& args, const Grads& grads, int level,
                                           const WeightTiling& tiling, unsigned job) {
  constexpr int kAtOnce = 16;
  const int vector = job % WeightTiling::kVectors;
  const int index = job / WeightTiling::kVectors;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < tiling.splits; first += kAtOnce) {
    Packed<float, 4> terms[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      terms[i] = Packed<float, 4>::load<Load::Written>(
          &partial_sums(grads, (first + i) * tiling.tiles + index, vector)->x,
          first + i < tiling.splits);
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      sums[i % 4] += terms[i / 4][i % 4];
    }
  }
  const WeightTile tile(args, level, index);
  const Layer& layer = args.layers[level * args.directions + tile.direction];
  const Source& sizes = tile.sizes;
  if (vector == WeightTiling::kVectors - 1) {
    if (tile.source + tile.feature + tile.lag == 0) {
      const int q = quad_lane();
      store_bias_grad<T>(args, layer, unpadded_row(args, tile.row + q),
                         q < 2 ? (q == 0 ? sums[0] : sums[1]) : (q == 2 ? sums[2] : sums[3]));
    }
    return;
  }
  const int row = unpadded_row(args, sizes.first_gate + tile.row + vector / 2);
  const std::int64_t own_row = row - tile.source * 2 * args.stages[0].units;
  const int feature = tile.feature + kSteps * quad_lane() + vector % 2 * 4;
  const Mixed& target = layer.weight_grads[tile.source];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row >= 0 && feature + i < sizes.features && target.data != nullptr) {
      write<T>(target, (own_row * sizes.taps + tile.lag) * sizes.features + feature + i, sums[i]);
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::stack
