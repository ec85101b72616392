// Fills the buffers. One warp fetches the weights by TMA, and two gather the
// windows row by row, so that they are never written out.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/scheduler.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// Each source's weights as (gate, unit, lag, feature). What lies outside arrives as zeros. With
/// pairs each gate has a map, as (unit of a pair, pair, lag, feature).
template <typename R>
struct WeightMaps {
  CUtensorMap of[kMaxDirections][kSources][R::kUnits == 2 ? R::kGates : 1];
};

/// A warp has this many rows of a gate, and each of its threads one in either half.
inline constexpr int kWarpRows = kColumnUnits / kGroupWarps;

/// Each block of a cluster loads this many of a gate's units, for both.
inline constexpr int kUnitsPerLoad = kColumnUnits / kClusterBlocks;

/// The next job is drawn this long before the end of a main loop, which hides the wait for its
/// ticket and its tables. Any sooner, and a cluster would hold work that an idle one could do.
inline constexpr int kLinesAhead = 10;

/// Waits until the consumers of both blocks are done with the next buffer, and returns its number.
template <typename Memory>
__device__ __forceinline__ int claim_buffer(Memory& shared, unsigned& claimed) {
  constexpr int kBuffers = Memory::kBuffers;
  const int buffer = claimed % kBuffers;
  wait_for(shared.emptied[buffer], (claimed++ / kBuffers + 1) % 2);
  return buffer;
}

template <typename T, typename R>
__device__ __forceinline__ void load_weights(const LayerArgs& args, const WeightMaps<R>& maps) {
  auto& shared = Shared<T, R>::get();
  const int first = blockIdx.x % kClusterBlocks * kUnitsPerLoad;
  const int lines = args.lines;
  unsigned claimed = 0;
  for_each_job(shared, 0, 1, [&](const Job& job, unsigned /*iteration*/) {
    std::int32_t corner[] = {0, 0, (first_unit_of(args, job) + first) / R::kUnits};
    int source = 0;
#pragma unroll 1
    for (int line = 0; line < lines; ++line) {
      const int buffer = claim_buffer(shared, claimed);
      if (is_elected()) {
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                       &shared.filled[buffer], sizeof shared.buffers[0].weights);
#pragma unroll
        for (int gate = 0; gate < R::kGates; ++gate) {
#pragma unroll
          for (int row = 0; row < kUnitsPerLoad;
               row += R::kUnits == 2 ? kWarpRows : kUnitsPerLoad) {
            const std::int32_t coordinates[] = {corner[0], corner[1], corner[2] + row / 2,
                                                R::kUnits == 2 ? 0 : gate};
            ptx::cp_async_bulk_tensor(
                ptx::space_cluster, ptx::space_global,
                shared.buffers[buffer].weights[gate][first + row],
                &maps.of[direction_of(args, job)][source][R::kUnits == 2 ? gate : 0], coordinates,
                &shared.filled[buffer], std::uint16_t{(1 << kClusterBlocks) - 1});
          }
        }
        if (line == max(lines - kLinesAhead, 0)) {
          ask_for_job(shared);
        }
      }
      if (corner[0] += shared.kLineElements; corner[0] >= args.windows[source].features) {
        corner[0] = 0;
        if (++corner[1] == args.windows[0].taps && source == 0) {
          corner[1] = 0;
          source = 1;
        }
      }
    }
  });
}

/// Eight lanes move one tap of a segment, a chunk of every line each. Each looks up two of its
/// rows. These warps share their schedulers with the consumers, so the usual cases take few
/// instructions.
template <typename T, typename R>
__device__ __forceinline__ void gather_tap(const LayerArgs& args, const Job& job, int tap,
                                           unsigned& claimed) {
  constexpr int kSteps = Shared<T, R>::kSteps;
  auto& shared = Shared<T, R>::get();
  const int chunk = threadIdx.x % kLineChunks;
  const int segment = threadIdx.x % kGatherThreads / kLineChunks;
  const int own_source = tap < args.windows[0].taps ? 0 : 1;
  const int feature_bytes = args.windows[own_source].features * static_cast<int>(sizeof(T));
  const int direction = direction_of(args, job);
  const int own_step = min(2 * chunk, kSteps - 2);
  const std::int32_t* sources = Tables(args).sources(direction, tap);
  const int2 two_rows = __ldg(reinterpret_cast<const int2*>(
      sources + ((job.tile * kTileSegments + segment) * kSteps + own_step)));
  const auto row_of = [&](int step) {
    return __shfl_sync(~0U, step % 2 == 0 ? two_rows.x : two_rows.y, step / 2, kLineChunks);
  };
  const auto for_each_line = [&](const auto& copy) {
#pragma unroll 1
    for (int line_start = 0; line_start < feature_bytes; line_start += kLineBytes) {
      const int buffer = claim_buffer(shared, claimed);
      const int byte = line_start + chunk * kChunkBytes;
      copy([&](int step) { return &shared.buffers[buffer].inputs.at(segment, step, chunk); }, byte,
           byte < feature_bytes);
      arrive_after_copies(shared.filled[buffer]);
    }
  };
  const Source& arrays = args.directions[direction].sources[own_source];
  const auto* input = static_cast<const char*>(arrays.steps);
  const int row_bytes = arrays.step_bytes;

  const unsigned first = row_of(0);
  const unsigned stride = row_of(1) - first;
  const bool is_evenly_spaced = min(two_rows.x, two_rows.y) >= 0 &&
                                two_rows.x == first + own_step * stride &&
                                two_rows.y == two_rows.x + stride;
  if (__all_sync(~0U, is_evenly_spaced)) {
    const char* start = row_address(input, first, row_bytes);
    const std::int64_t hop = std::int64_t{static_cast<int>(stride)} * row_bytes;
    for_each_line([&](const auto& target, int byte, bool exists) {
      const char* source = start + byte;
#pragma unroll
      for (int step = 0; step < kSteps; ++step, source += hop) {
        // Or the compiler would keep every step's offset in registers.
        asm volatile("" : "+l"(source));
        copy_or_zero(target(step), source, exists);
      }
    });
  } else if (__all_sync(~0U,
                        max(two_rows.x + 0U, two_rows.y + 0U) <= static_cast<unsigned>(kNoRow))) {
    for_each_line([&](const auto& target, int byte, bool exists) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int row = row_of(step);
        copy_or_zero(target(step), row_address(input + byte, row, row_bytes), exists && row >= 0);
      }
    });
  } else {
    const auto* history_end = static_cast<const char*>(arrays.history_end);
    for_each_line([&](const auto& target, int byte, bool exists) {
#pragma unroll 2
      for (int step = 0; step < kSteps; ++step) {
        const int row = row_of(step);
        copy_or_zero(target(step),
                     row_address((row >= 0 ? input : history_end) + byte, row, row_bytes),
                     exists && row != kNoRow);
      }
    });
  }
}

template <typename T, typename R>
__device__ __forceinline__ void gather_inputs(const LayerArgs& args) {
  unsigned claimed = 0;
  for_each_job(Shared<T, R>::get(), 0, 1, [&](const Job& job, unsigned /*iteration*/) {
#pragma unroll 1
    for (int tap = 0; tap < args.taps(); ++tap) {
      gather_tap<T, R>(args, job, tap, claimed);
    }
  });
}

}  // namespace torchqrnn::kernels::cuda::sm90
