// Hands out jobs by ticket. A job waits only for lower tickets, and those are held by blocks that
// are running, so the kernel finishes however little of the card it gets.
#pragma once

#include "kernels/cuda/sm90/block.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// One warp of a cluster's first block tells both blocks what to do in each iteration, with a lane
/// for each.
template <bool Backward, typename Memory>
__device__ __forceinline__ void schedule(const LayerArgs& args, Memory& shared) {
  const int rank = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned iteration = 0;; ++iteration) {
    const unsigned ticket = uniform(rank == 0 ? Tables(args).draw_ticket() : 0);
    const Job job = args.tiling.job(ticket, rank, Backward);
    const auto post = [&](unsigned slot) {
      if (rank < kClusterBlocks) {
        send_to(rank, &shared.jobs[slot], shared.posted[slot], job.tile, job.column);
      }
    };
    post(iteration % kJobSlots);
    if (ticket >= args.tiling.tickets()) {
      // The other consumer must hear of the end too.
      return post((iteration + 1) % kJobSlots);
    }
    wait_for(shared.asked, iteration % 2);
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
    wait_for(shared.posted[iteration % kJobSlots], iteration / kJobSlots % 2);
    const Job& posted = shared.jobs[iteration % kJobSlots];
    const Job job{uniform(posted.tile), uniform(posted.column)};
    if (job.tile < 0) {
      return;
    }
    function(job, iteration);
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90
