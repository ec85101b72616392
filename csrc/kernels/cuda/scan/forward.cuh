// The forward scan: summarise each segment, scan the summaries, replay.
#pragma once

#include "kernels/cuda/scan/segment.cuh"
#include "kernels/cuda/scan/tile_scan.cuh"

namespace torchqrnn::kernels::cuda {

template <typename T, typename R, int Width, int Steps, int MinBlocks, Cuts C>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_forward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Work = Segment<T, R, Width, Steps, C>;
  using Cell = typename Work::Cell;
  using Vector = typename Work::Vector;
  TileScan<Cell, R::kUnits, Width, false, C> scan(args, tiling);
  const typename Work::Own channels(args, scan.first_channel());
  const typename Work::CellConstants constants(args, channels);

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    Work segment(args, channels, (std::int64_t{tile} * blockDim.y + threadIdx.y) * Steps);
    segment.load_gates();

    // Summarise: run the segment from a zero cell, and track what is left of any other.
    typename Work::Activated gates[Steps][Width];
    segment.activate(gates, constants);
    Vector decay;
    Vector gain{};
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      segment.restart(s, gain);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        decay.of[lane] = gates[s][lane].decay(s == 0 ? unity<Cell>() : decay.of[lane]);
        gain.of[lane] = gates[s][lane].advance(gain.of[lane]);
      }
    }
    scan.put(decay, gain, segment.cuts.any());
    Vector cell = scan.entering(tile);

    if (args.checkpoints != nullptr && segment.is_stored(0) &&
        segment.segments_since_checkpoint() == 0) {
      segment.store_checkpoint(cell);
    }

    // Replay from the true cell. The last state comes from here, so it agrees with the last output
    // to the bit.
    T* target = segment.start(args.output.data, args.output);
#pragma unroll
    for (int s = 0; s < Steps; target += segment.stride(args.output, s++)) {
      segment.restart(s, cell);
      Cell output[Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        cell.of[lane] = gates[s][lane].advance(cell.of[lane]);
        output[lane] = gates[s][lane].gate_output(cell.of[lane]);
      }
      segment.store(target, s, output);
      if (R::kPooling && segment.cuts.closes(s)) {
        segment.store_last_state(segment.state_offset(s), cell, target);
      }
    }

    if (R::kPooling && !(C == Cuts::Any && args.is_ragged())) {
      if (segment.last_step() >= 0) {
        target -= (Steps - segment.last_step()) * args.output.step;
        segment.store_last_state(channels.state(), cell, target);
      } else if (channels.exist && channels.span.is_empty() && tile + threadIdx.y == 0) {
        // Not the replayed cell: padding would have turned an infinite one into NaN.
        const bool given = args.carry_in != nullptr;
        segment.store_last_state(
            channels.state(),
            given ? segment.load_cells(args.carry_in, channels.state()) : Vector{}, nullptr);
      }
    }
  }
}

}  // namespace torchqrnn::kernels::cuda
