// Fills the buffers: the gate gradients by TMA, and the windows row by row. For TF32 another warp
// group then transposes the windows in place.
#pragma once

#include <cuda.h>

#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/sm90/wgrad/tile.cuh"

namespace torchqrnn::kernels::cuda::sm90::wgrad {

/// In the loader and the transposer, a lane has one chunk of eight consecutive lines of a panel.
struct PanelShare {
  static constexpr int kLines = 8;

  int panel = uniform(group_thread() / 32);
  int first_line = threadIdx.x % 32 / kLineChunks * kLines;
  int chunk = threadIdx.x % kLineChunks;

  template <typename Slab>
  __device__ __forceinline__ uint4& in(Slab& slab, int line) const {
    return slab.windows[panel][first_line + line][chunk ^ line];
  }
};

template <typename T>
__device__ __forceinline__ void load_gate_grads(const CUtensorMap& map, int first_gate, int slab,
                                                int buffer) {
  using Memory = TileMemory<T>;
  Memory& shared = Memory::get();
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                 &shared.filled[buffer], sizeof shared.slabs[0].gate_grads);
#pragma unroll
  for (int line = 0; line < Memory::kGateLines; ++line) {
    const std::int32_t corner[] = {first_gate + line * Memory::kLineElements,
                                   slab * Memory::kTokens};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                              shared.slabs[buffer].gate_grads[line], &map, corner,
                              &shared.filled[buffer]);
  }
}

template <typename T>
__device__ __forceinline__ void load_slabs(const WeightGradArgs& args, const Tile<T>& tile,
                                           const CUtensorMap& map, int first, int count) {
  using Memory = TileMemory<T>;
  constexpr int kPanelsPerLine = Memory::kTokens / kPanelLines;
  Memory& shared = Memory::get();
  const PanelShare share;
  const WeightGrad& grad = tile.grad();
  const auto column = tile.column(share.panel / kPanelsPerLine * Memory::kLineElements +
                                  share.chunk * (kChunkBytes / sizeof(T)));
  const T* steps = static_cast<const T*>(grad.source.steps) + column.feature;
  const T* history_end = static_cast<const T*>(grad.source.history_end) + column.feature;
  const int row_bytes = grad.source.step_bytes;
  // The tables of a packed batch cannot be checked, so any row may be out of range.
  const int first_row = grad.source.history_end != nullptr ? -column.tap * args.history_rows : 0;
  const unsigned rows_in_range = column.exists ? args.tokens - first_row : 0;

  // Each lane looks up one token of each panel, a round of the buffers before it is needed.
  const std::int32_t* table = grad.window_rows + std::int64_t{column.tap} * args.tokens;
  const int end = column.tap < grad.window.taps ? args.tokens : 0;
  int next_rows[kBuffers];
  const auto look_up = [&](int slab) {
#pragma unroll
    for (int i = 0; i < kBuffers; ++i) {
      const int token = (slab + i) * Memory::kTokens + share.panel % kPanelsPerLine * kPanelLines +
                        threadIdx.x % 32;
      next_rows[i] = token < end ? __ldg(table + token) : kNoRow;
    }
  };
  look_up(first);
#pragma unroll 1
  for (int round = 0; round < count; round += kBuffers) {
    int rows[kBuffers];
    memcpy(rows, next_rows, sizeof rows);
    look_up(first + round + kBuffers);
#pragma unroll
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      if (round + buffer >= count) {
        break;
      }
      wait_for(shared.emptied[buffer], (round / kBuffers + 1) % 2);
      if (share.panel == 0 && is_elected()) {
        load_gate_grads<T>(map, tile.first_gate, first + round + buffer, buffer);
      }
#pragma unroll
      for (int line = 0; line < share.kLines; ++line) {
        const int row = __shfl_sync(~0U, rows[buffer], line, share.kLines);
        copy_or_zero(&share.in(shared.slabs[buffer], line),
                     row_address(row >= 0 ? steps : history_end, row, row_bytes),
                     static_cast<unsigned>(row) - first_row < rows_in_range);
      }
      arrive_after_copies(shared.filled[buffer]);
    }
  }
}

/// Makes each line of a panel one feature of all its tokens, rounded to TF32. Feature 4·q + i goes
/// to line 8·i + q, and the even tokens of each eight come first, so that no lanes meet in a bank.
__device__ __forceinline__ void transpose_slabs(unsigned count) {
  auto& shared = TileMemory<float>::get();
  const PanelShare share;
#pragma unroll 1
  for (unsigned index = 0; index < count; ++index) {
    auto& slab = shared.slabs[index % kBuffers];
    wait_for(shared.filled[index % kBuffers], index / kBuffers % 2);
    float values[share.kLines][4];
#pragma unroll
    for (int token = 0; token < share.kLines; ++token) {
      const uint4 chunk = share.in(slab, token);
      memcpy(values[token], &chunk, sizeof chunk);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto of = [&](int pair) { return round_to_tf32(values[2 * pair + i % 2][i / 2]); };
      slab.windows[share.panel][i / 2 * 8 + share.chunk]
                  [(share.first_line / 4 + i % 2) ^ share.chunk] = {of(0), of(1), of(2), of(3)};
    }
    // The tensor cores read through another proxy than this one.
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::mbarrier_arrive(&shared.transposed[index % kBuffers]);
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90::wgrad
