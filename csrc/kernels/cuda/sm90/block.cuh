// What the warp groups of a block share. One of them loads. The other two play ping-pong: one
// multiplies while the other pools.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/sm90/instructions.cuh"
#include "kernels/cuda/sm90/tables.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = 32 * kGroupWarps;
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerThreads = kConsumers * kGroupThreads;
inline constexpr int kBlockThreads = kConsumerThreads + kGroupThreads;
inline constexpr int kGatherThreads = 64;
inline constexpr int kMostBuffers = 6;

inline constexpr int kChunkBytes = 16;
inline constexpr int kLineChunks = kLineBytes / kChunkBytes;

/// The names of the block's barriers. Each consumer adds its number.
inline constexpr int kPingPongBarrier = 1;
inline constexpr int kStagingBarrier = kPingPongBarrier + kConsumers;

/// The loader is at most kMostBuffers jobs ahead, so a slot has been read before it is reused.
inline constexpr int kJobSlots = std::bit_ceil(2U * kMostBuffers);

/// A line for each token of a tile. The segments are interleaved, because a thread's accumulators
/// take two lines out of every eight: so it gets two whole segments.
template <int Steps>
struct TokenLines {
  uint4 chunks[Steps][kTileSegments][kLineChunks];

  /// Swizzled as the tensor cores expect, which also spreads every access over all banks.
  __device__ __forceinline__ uint4& at(int segment, int step, int chunk) {
    return chunks[step][segment][chunk ^ segment];
  }
};

template <typename T, typename R>
struct Shared {
  static constexpr int kSteps = segment_steps(R::kGates);
  static constexpr int kTokens = kTileSegments * kSteps;
  static constexpr int kLineElements = kLineBytes / sizeof(T);
  static constexpr int kChunkElements = kChunkBytes / sizeof(T);
  static constexpr int kUnitLines = kColumnUnits / kLineElements;

  /// Sum 4·step + 2·u + s of a gate belongs to the thread's unit u and segment s.
  using Sums = float[R::kGates][4 * kSteps];

  struct Buffer {
    uint4 weights[R::kGates][kColumnUnits][kLineChunks];
    TokenLines<kSteps> inputs;
  };

  /// It comes first, since the kernel without a GEMM has nothing else.
  TokenLines<kSteps> staging[kConsumers][kUnitLines];

  /// As many as fit in 224 KB.
  static constexpr int kBuffers = std::min<int>(
      ((224 << 10) - sizeof(TokenLines<kSteps>[kConsumers][kUnitLines])) / sizeof(Buffer),
      kMostBuffers);
  Buffer buffers[kBuffers];
  Barrier filled[kBuffers];
  Barrier emptied[kBuffers];
  Barrier posted[kJobSlots];
  Barrier asked;
  Job jobs[kJobSlots];

  static __device__ __forceinline__ Shared& get() {
    extern __shared__ __align__(1024) std::uint8_t block_memory[];
    return *reinterpret_cast<Shared*>(block_memory);
  }

  __device__ __forceinline__ void initialize() {
    if (threadIdx.x == 0) {
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        ptx::mbarrier_init(&filled[buffer], kGatherThreads + 1);
        ptx::mbarrier_init(&emptied[buffer], kClusterBlocks * kGroupWarps);
      }
      for (Barrier& barrier : posted) {
        ptx::mbarrier_init(&barrier, 1);
      }
      ptx::mbarrier_init(&asked, 1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    sync_cluster();
  }
};

__device__ __forceinline__ unsigned group_thread() {
  return threadIdx.x % kGroupThreads;
}

__device__ __forceinline__ int direction_of(const LayerArgs& args, const Job& job) {
  return job.column >= args.tiling.direction_columns ? 1 : 0;
}

__device__ __forceinline__ int first_unit_of(const LayerArgs& args, const Job& job) {
  return (job.column - direction_of(args, job) * args.tiling.direction_columns) * kColumnUnits;
}

}  // namespace torchqrnn::kernels::cuda::sm90
