// Fills the stages. One warp has the copy engine fetch the weights, and two gather the
// windows row by row, so that they are never written out.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/scheduler.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// Each direction's weights as (gate, unit, lag, feature). What lies outside arrives as zeros.
struct WeightMaps {
  CUtensorMap of[kMaxDirections];
};

/// Each block of a cluster loads this many of a gate's units, for both.
inline constexpr int kUnitsPerLoad = kColumnUnits / kClusterBlocks;

/// Waits until the consumers of both blocks are done with the next stage, and returns its number.
template <typename Memory>
__device__ __forceinline__ int claim_stage(Memory& shared, unsigned& claimed) {
  const int stage = claimed % kStages;
  wait_for(shared.emptied[stage], (claimed++ / kStages + 1) % 2);
  return stage;
}

/// A warp fetches the small things that a consumer would otherwise wait for, a sector per lane.
template <typename T, typename R, bool Backward>
__device__ __forceinline__ void prefetch_for_consumer(const LayerArgs& args, const Job& job) {
  constexpr int kTokens = Shared<T, R>::kTokens;
  const int lane = threadIdx.x % 32;
  const int direction = direction_of(args, job);
  prefetch(Tables(args).segments(direction) + (job.tile * kTileSegments + lane % kTileSegments));
  prefetch(Tables(args).rows(direction) + (job.tile * kTokens + lane * kTokens / 32));
  const int unit = first_unit_of(args, job) + lane % 8 * 8;
  if (const auto* bias = static_cast<const T*>(args.directions[direction].bias); bias != nullptr && lane / 8 < R::kGates && unit < args.units) {
    prefetch(bias + (lane / 8 * args.units + unit));
  }
  if constexpr (Backward) {
    prefetch(checkpoints_of(args, job) + 2 * lane);
    prefetch(checkpoints_of(args, job) + 2 * lane + 64);
  }
}

template <typename T, typename R, bool Backward>
__device__ __forceinline__ void load_weights(const LayerArgs& args, const WeightMaps& maps) {
  auto& shared = Shared<T, R>::get();
  const int first = blockIdx.x % kClusterBlocks * kUnitsPerLoad;
  const int lines = shared.lines_per_tap(args) * args.tiling.window;
  unsigned claimed = 0;
  for_each_job(shared, 0, 1, [&](const Job& job, unsigned /*turn*/) {
    prefetch_for_consumer<T, R, Backward>(args, job);
    std::int32_t corner[] = {0, 0, first_unit_of(args, job) + first, 0};
#pragma unroll 1
    for (int line = 0; line < lines; ++line) {
      const int stage = claim_stage(shared, claimed);
      if (is_elected()) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &shared.filled[stage], sizeof shared.stages[0].weights);
#pragma unroll
      for (int gate = 0; gate < R::kGates; ++gate) {
        corner[3] = gate;
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared.stages[stage].weights[gate][first], &maps.of[direction_of(args, job)], corner, &shared.filled[stage], std::uint16_t{(1 << kClusterBlocks) - 1});
      }
      // No sooner, or one cluster would hold work that an idle one could do.
      if (line == max(lines - kStages, 0)) {
        ask_for_job(shared);
      }
      }
      if (corner[0] += shared.kLineElements; corner[0] >= args.features) {
        corner[0] = 0;
        ++corner[1];
      }
    }
  });
}

/// Eight lanes move a segment, a chunk of each line each. Each looks up two of its rows.
template <typename T, typename R>
__device__ __forceinline__ void gather_inputs(const LayerArgs& args) {
  using Memory = Shared<T, R>;
  Memory& shared = Memory::get();
  const int chunk = threadIdx.x % kLineChunks;
  const int segment = threadIdx.x % kGatherThreads / kLineChunks;
  const int row_bytes = args.features * static_cast<int>(sizeof(T));
  unsigned claimed = 0;
  for_each_job(shared, 0, 1, [&](const Job& job, unsigned /*turn*/) {
    const int direction = direction_of(args, job);
#pragma unroll 1
    for (int lag = 0; lag < args.tiling.window; ++lag) {
      const int token = (job.tile * kTileSegments + segment) * Memory::kSteps + min(2 * chunk, Memory::kSteps - 2);
      const int2 own = __ldg(reinterpret_cast<const int2*>(Tables(args).sources(direction, lag) + token));
      const auto row_of = [&](int step) { return __shfl_sync(~0U, step % 2 == 0 ? own.x : own.y, step / 2, kLineChunks); };
      const bool reads_history = __any_sync(~0U, max(own.x + 0U, own.y + 0U) > static_cast<unsigned>(kNoRow));
#pragma unroll 1
      for (int line_start = 0; line_start < row_bytes; line_start += kLineBytes) {
        const int byte = line_start + chunk * kChunkBytes;
        const int stage = claim_stage(shared, claimed);
        auto& lines = shared.stages[stage].inputs;
        if (!reads_history) {
          const char* input = static_cast<const char*>(args.input) + byte;
#pragma unroll
          for (int step = 0; step < Memory::kSteps; ++step) {
            const int row = row_of(step);
            copy_or_zero(&lines.at(segment, step, chunk), row_address(input, row, row_bytes), row >= 0 && byte < row_bytes);
          }
        } else {
#pragma unroll 2
          for (int step = 0; step < Memory::kSteps; ++step) {
            const int row = row_of(step);
            const void* first = row >= 0 ? args.input : args.directions[direction].history_end;
            copy_or_zero(&lines.at(segment, step, chunk), row_address(static_cast<const char*>(first) + byte, row, row_bytes), row != kNoRow && byte < row_bytes);
          }
        }
        arrive_after_copies(shared.filled[stage]);
      }
    }
  });
}

}  // namespace torchqrnn::kernels::cuda::sm90
