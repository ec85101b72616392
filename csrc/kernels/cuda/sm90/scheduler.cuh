// Hands out jobs by ticket. A job waits only for lower tickets, and those are held by blocks that
// are running, so the kernel finishes however little of the card it gets.
#pragma once

#include "kernels/cuda/sm90/block.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// One thread of a cluster's first block tells both blocks what to do in each turn.
template <bool Backward, typename Memory>
__device__ __forceinline__ void schedule(const LayerArgs& args, Memory& shared) {
  const auto post = [&](unsigned turn, unsigned ticket) {
    const unsigned slot = turn % kJobSlots;
#pragma unroll 1
    for (int rank = 0; rank < kClusterBlocks; ++rank) {
      const Job job = args.tiling.job(ticket, rank, Backward);
      send_to(rank, &shared.jobs[slot], shared.posted[slot], job.tile, job.column);
    }
  };
#pragma unroll 1
  for (unsigned turn = 0;; ++turn) {
    const unsigned ticket = atomicAdd(Tables(args).next_ticket(), 1U);
    post(turn, ticket);
    if (ticket >= args.tiling.tickets()) {
      // The other consumer must hear of the end too.
      return post(turn + 1, ticket);
    }
    wait_for(shared.asked, turn % 2);
  }
}

/// Once for each job, when the next should be drawn.
template <typename Memory>
__device__ __forceinline__ void ask_for_job(Memory& shared) {
  ptx::mbarrier_arrive(&shared.asked);
}

/// A whole warp calls `function(job, turn)` for every `stride`-th job of this block.
template <typename Memory, typename Function>
__device__ __forceinline__ void for_each_job(Memory& shared, unsigned first, unsigned stride,
                                             const Function& function) {
#pragma unroll 1
  for (unsigned turn = first;; turn += stride) {
    wait_for(shared.posted[turn % kJobSlots], turn / kJobSlots % 2);
    const Job& posted = shared.jobs[turn % kJobSlots];
    const Job job{uniform(posted.tile), uniform(posted.column)};
    if (job.tile < 0) {
      return;
    }
    function(job, turn);
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90
