// The GEMM. Both operands have a row for each token, so the dimension that is summed is not the
// contiguous one. The tensor cores take halves that way. In TF32 the gate gradients go through the
// consumers' registers, which may hold any layout, and the windows arrive transposed.
#pragma once

#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/sm90/wgrad/tile.cuh"

namespace torchqrnn::kernels::cuda::sm90::wgrad {

/// In TF32 a consumer has 2 × 64 gates by all features, and in half precision 64 features by all
/// gates.
template <typename T>
using TileSums = std::conditional_t<sizeof(T) == 4, float[2][64], float[1][128]>;

/// Both of these call `started` once all of the slab before has been read.
template <typename T, typename Started>
__device__ __forceinline__ void multiply_halves(const typename TileMemory<T>::Slab& slab, int warp,
                                                TileSums<T>& sums, const Started& started) {
  // The tensor cores read through another proxy than the windows were written through.
  ptx::fence_proxy_async(ptx::space_shared);
  constexpr unsigned kLineBlock = sizeof slab.gate_grads[0];
  const std::uint64_t left = describe_transposed(slab.windows[warp / kGroupWarps * 2], kLineBlock);
  const std::uint64_t right = describe_transposed(slab.gate_grads, kLineBlock);
  wgmma_fence();
#pragma unroll
  for (int token = 0; token < TileMemory<T>::kTokens; token += 16) {
    multiply_transposed<T>(sums[0], left + token * kLineChunks, right + token * kLineChunks);
  }
  wgmma_commit();
  wgmma_wait<1>();
  started();
}

/// An instruction takes a step of eight tokens. Shared memory is slow to answer, so a lane reads
/// for two steps while the two before them run.
template <typename Started>
__device__ __forceinline__ void multiply_tf32(const TileMemory<float>::Slab& slab, int warp,
                                              TileSums<float>& sums, const Started& started) {
  const int lane = threadIdx.x % 32;
  const std::uint64_t right = describe_operand(slab.windows);
#pragma unroll
  for (int first_step = 0; first_step < 4; first_step += 2) {
    // A warp has a line of 32 gates. A lane has two neighbours in each half of it, for two tokens.
    uint2 left[2][2][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i / 4;
      const int half = i / 2 % 2;
      const int token = lane % 4 * 2 + i % 2;
      const uint4& chunk =
          slab.gate_grads[warp][8 * (first_step + step) + token][(half * 4 + lane / 8) ^ token];
      left[step][half][i % 2] = reinterpret_cast<const uint2*>(&chunk)[lane / 4 % 2];
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      multiply(sums[i % 2], left[i / 2][i % 2], right + 2 * (first_step + i / 2));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (first_step == 0) {
      started();
    }
  }
}

template <typename T>
__device__ __forceinline__ void multiply_slabs(unsigned count, TileSums<T>& sums) {
  auto& shared = TileMemory<T>::get();
  const int warp = uniform(threadIdx.x / 32);
  __builtin_assume(count > 0);
#pragma unroll 1
  for (unsigned index = 0; index < count; ++index) {
    const unsigned buffer = index % kBuffers;
    const auto release_the_slab_before = [&] {
      if (index > 0 && threadIdx.x % 32 == 0) {
        ptx::mbarrier_arrive(&shared.emptied[(index - 1) % kBuffers]);
      }
    };
    if constexpr (sizeof(T) == 2) {
      wait_for(shared.filled[buffer], index / kBuffers % 2);
      multiply_halves<T>(shared.slabs[buffer], warp, sums, release_the_slab_before);
    } else {
      wait_for(shared.transposed[buffer], index / kBuffers % 2);
      multiply_tf32(shared.slabs[buffer], warp, sums, release_the_slab_before);
    }
  }
  wgmma_wait<0>();
  hold(sums);
}

/// Lays the sums out as the tile's rows, and so undoes the orders that the main loop chose.
template <typename T>
__device__ __forceinline__ void put_sums(const TileSums<T>& sums) {
  const int warp = threadIdx.x / 32;
  const int row = threadIdx.x % 32 / 4;
  const int pair = threadIdx.x % 4;
  auto& tile = TileMemory<T>::get().sums;
#pragma unroll
  for (int i = 0; i < 128; ++i) {
    const int half = i / 2 % 2;
    if constexpr (sizeof(T) == 2) {
      tile[i / 4 * 8 + pair * 2 + i % 2][warp * 16 + half * 8 + row] = sums[0][i];
    } else {
      tile[warp * 32 + i / 64 * 16 + row * 2 + half]
          [i % 64 / 16 * 32 + pair * 8 + i % 2 * 4 + i / 4 % 4] = sums[i / 64][i % 64];
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90::wgrad
