// The forward scan: summarise each segment, scan the summaries, replay.
#pragma once

#include "kernels/cuda/scan/segment.cuh"
#include "kernels/cuda/scan/tile_scan.cuh"

namespace torchqrnn::ops::cuda {

/// Stores a sequence's last cell and a copy of its last output, or zeros if there is no `output`.
template <typename T, int Width>
__device__ __forceinline__ void store_last_state(const ScanArgs& args, std::int64_t channel,
                                                 const Lanes<Accumulator<T>, Width>& cell,
                                                 const T* output) {
  auto* cells = static_cast<Accumulator<T>*>(args.carry_out) + channel;
  *reinterpret_cast<Lanes<Accumulator<T>, Width>*>(cells) = cell;
  using Outputs = Lanes<T, Width>;
  *reinterpret_cast<Outputs*>(static_cast<T*>(args.last_output) + channel) =
      output != nullptr ? *reinterpret_cast<const Outputs*>(output) : Outputs{};
}

template <typename T, Rule R, int Width, int Steps, int MinBlocks>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_forward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Value = Accumulator<T>;
  using Vector = Lanes<Value, Width>;
  using Work = Segment<T, R, Width, Steps>;
  TileScan<Value, Width, false> scan(args, tiling);
  const Channels channels(args, scan.first_channel());

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    Work segment(args, channels, (std::int64_t{tile} * blockDim.y + threadIdx.y) * Steps);
    segment.load_gates();

    // Summarise: run the segment from a zero cell, and track what is left of any other.
    typename Work::Gates gates[Steps][Width];
    Vector decay;
    Vector gain;
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        gates[s][lane] = segment.activate(s, lane);
        decay.of[lane] = gates[s][lane].decay(s == 0 ? 1 : decay.of[lane]);
        gain.of[lane] = gates[s][lane].advance(s == 0 ? 0 : gain.of[lane]);
      }
    }
    scan.put(decay, gain);
    Vector cell = scan.entering(tile);

    if (args.checkpoints != nullptr && segment.is_stored(0) &&
        segment.segments_since_checkpoint() == 0) {
      segment.checkpoint() = cell;
    }

    // Replay from the true cell.
    T* target = segment.start(args.output.data, args.output);
#pragma unroll
    for (int s = 0; s < Steps; ++s, target += args.output.step) {
      Value output[Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        cell.of[lane] = gates[s][lane].advance(cell.of[lane]);
        output[lane] = gates[s][lane].gate_output(cell.of[lane]);
      }
      segment.store(target, s, output);
    }

    // The last state comes from the replay, so it agrees with the last output to the bit.
    if constexpr (is_pooling(R)) {
      if (segment.last_step() >= 0) {
        target -= (Steps - segment.last_step()) * args.output.step;
        store_last_state<T, Width>(args, channels.first, cell, target);
      } else if (channels.exist && channels.span.is_empty() && tile + threadIdx.y == 0) {
        store_last_state<T, Width>(args, channels.first, cell, nullptr);
      }
    }
  }
}

}  // namespace torchqrnn::ops::cuda
