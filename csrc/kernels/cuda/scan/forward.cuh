// The forward scan: summarise each segment, scan the summaries, replay.
#pragma once

#include "kernels/cuda/scan/segment.cuh"
#include "kernels/cuda/scan/tile_scan.cuh"

namespace torchqrnn::kernels::cuda {

template <typename T, int Width>
__device__ __forceinline__ void store_last_state(const ScanArgs& args, std::int64_t channel,
                                                 const Lanes<Accumulator<T>, Width>& cell,
                                                 const Lanes<T, Width>& output) {
  auto* cells = static_cast<Accumulator<T>*>(args.carry_out) + channel;
  *reinterpret_cast<Lanes<Accumulator<T>, Width>*>(cells) = cell;
  *reinterpret_cast<Lanes<T, Width>*>(static_cast<T*>(args.last_output) + channel) = output;
}

template <typename T, typename R, int Width, int Steps, int MinBlocks, Cuts C>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_forward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Value = Accumulator<T>;
  using Vector = Lanes<Value, Width>;
  using Outputs = Lanes<T, Width>;
  using Work = Segment<T, R, Width, Steps, C>;
  TileScan<Value, Width, false, C> scan(args, tiling);
  const Channels channels(args, scan.first_channel());

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    Work segment(args, channels, (std::int64_t{tile} * blockDim.y + threadIdx.y) * Steps);
    segment.load_gates();

    // Summarise: run the segment from a zero cell, and track what is left of any other.
    typename Work::Activated gates[Steps][Width];
    segment.activate(gates);
    Vector decay;
    Vector gain{};
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      segment.restart(s, gain);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        decay.of[lane] = gates[s][lane].decay(s == 0 ? 1 : decay.of[lane]);
        gain.of[lane] = gates[s][lane].advance(gain.of[lane]);
      }
    }
    scan.put(decay, gain, segment.cuts.any());
    Vector cell = scan.entering(tile);

    if (args.checkpoints != nullptr && segment.is_stored(0) &&
        segment.segments_since_checkpoint() == 0) {
      segment.checkpoint() = cell;
    }

    // Replay from the true cell. The last state comes from here, so it agrees with the last output
    // to the bit.
    T* target = segment.start(args.output.data, args.output);
#pragma unroll
    for (int s = 0; s < Steps; target += segment.stride(args.output, s++)) {
      segment.restart(s, cell);
      Value output[Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        cell.of[lane] = gates[s][lane].advance(cell.of[lane]);
        output[lane] = gates[s][lane].gate_output(cell.of[lane]);
      }
      segment.store(target, s, output);
      if (R::kPooling && segment.cuts.closes(s)) {
        store_last_state(args, segment.state_offset(s), cell,
                         *reinterpret_cast<const Outputs*>(target));
      }
    }

    if (R::kPooling && !(C == Cuts::Any && args.is_ragged())) {
      if (segment.last_step() >= 0) {
        target -= (Steps - segment.last_step()) * args.output.step;
        store_last_state(args, channels.first, cell, *reinterpret_cast<const Outputs*>(target));
      } else if (channels.exist && channels.span.is_empty() && tile + threadIdx.y == 0) {
        // Not the replayed cell: padding would have turned an infinite one into NaN.
        const bool given = args.carry_in != nullptr;
        store_last_state(args, channels.first,
                         given ? load_cells<Value, Width>(args.carry_in, channels.first) : Vector{},
                         Outputs{});
      }
    }
  }
}

}  // namespace torchqrnn::kernels::cuda
