// Hands out jobs by ticket. A job waits only for lower tickets, and those are held by blocks that
// are running, so the kernel finishes however little of the card it gets.
#pragma once

#include "kernels/cuda/sm90/block.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename Memory>
__device__ __forceinline__ Job wait_for_job(Memory& shared, unsigned iteration) {
  wait_for(shared.posted[iteration % kJobSlots], iteration / kJobSlots % 2);
  const Job& posted = shared.jobs[iteration % kJobSlots];
  return {uniform(posted.tile), uniform(posted.column)};
}

/// Brings a job's tables into L1. The gathering warps cannot fill a buffer until they have read
/// them.
__device__ __forceinline__ void prefetch_tables(const LayerArgs& args, const Job& job) {
  const Tables tables(args);
  const int direction = direction_of(args, job);
  const int tokens = kTileSegments * args.tiling.steps;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int tap = lane / 16 - 1; tap < args.taps(); tap += 2) {
    prefetch_to_l1(tables.sources(direction, tap) + job.tile * tokens +
                   min(lane % 16 * 8, tokens - 1));
  }
  prefetch_to_l1(tables.segments(direction) + job.tile * kTileSegments + lane % kTileSegments);
}

/// One warp of each block runs this. In a cluster's first block it draws the tickets, and tells
/// both blocks what to do in each iteration.
template <bool Backward, typename Memory>
__device__ __forceinline__ void schedule(const LayerArgs& args, Memory& shared) {
  const bool draws = blockIdx.x % kClusterBlocks == 0;
  const int rank = threadIdx.x % 32;
  const auto draw = [&](unsigned iteration) {
    const unsigned ticket = uniform(rank == 0 ? Tables(args).draw_ticket() : 0);
    const Job job = args.tiling.job(ticket, rank, Backward);
    // The other consumer must hear of the end too.
    for (unsigned i = iteration; i <= iteration + (job.tile < 0) && rank < kClusterBlocks; ++i) {
      send_to(rank, &shared.jobs[i % kJobSlots], shared.posted[i % kJobSlots], job.tile,
              job.column);
    }
    __syncwarp();
  };
#pragma unroll 1
  for (unsigned iteration = 0;; ++iteration) {
    if (draws) {
      draw(iteration);
    }
    const Job job = wait_for_job(shared, iteration);
    if (job.tile < 0) {
      return;
    }
    prefetch_tables(args, job);
    if (draws) {
      wait_for(shared.asked, iteration % 2);
    }
  }
}

/// Once for each job, when the next should be drawn.
template <typename Memory>
__device__ __forceinline__ void ask_for_job(Memory& shared) {
  ptx::mbarrier_arrive(&shared.asked);
}

/// A whole warp calls `function(job, iteration)` for every `stride`-th job of this block.
template <typename Memory, typename Function>
__device__ __forceinline__ void for_each_job(Memory& shared, unsigned first, unsigned stride,
                                             const Function& function) {
#pragma unroll 1
  for (unsigned iteration = first;; iteration += stride) {
    const Job job = wait_for_job(shared, iteration);
    if (job.tile < 0) {
      return;
    }
    function(job, iteration);
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90
