// The backward scan: the cells are recomputed forwards from checkpoints while their gradient is
// scanned backwards. Both obey maps with the same decay.
#pragma once

#include "kernels/cuda/scan/segment.cuh"
#include "kernels/cuda/scan/tile_scan.cuh"

namespace torchqrnn::ops::cuda {

template <typename T, int Width, int Steps>
__device__ __forceinline__ void add_to_step(Packed<T, Width> (&packs)[Steps], int step,
                                            const T* addends) {
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    const auto addend = static_cast<Accumulator<T>>(addends[lane]);
    // A run-time index would move the array out of registers.
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      packs[s].set(lane, packs[s][lane] + (s == step ? addend : 0));
    }
  }
}

template <typename T, Rule R, int Width, int Steps, int MinBlocks>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_backward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Value = Accumulator<T>;
  using Vector = Lanes<Value, Width>;
  using Work = Segment<T, R, Width, Steps>;
  using Gates = typename Work::Gates;
  constexpr int kOutputGate = 2;
  TileScan<Value, Width, true> scan(args, tiling);
  const Channels channels(args, scan.first_channel());
  Vector* const cell_gains = scan.shared(2);

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    const std::int64_t tile_in_time = tiling.tiles - 1 - tile;
    Work segment(args, channels, (tile_in_time * blockDim.y + threadIdx.y) * Steps);
    typename Work::Pack output_grads[Steps];
    Vector cell = segment.is_stored(0) ? segment.checkpoint() : Vector{};
    segment.template load<true>(args.output.data, args.output, output_grads);
    segment.load_gates();
    if (is_pooling(R) && args.last_output != nullptr && segment.last_step() >= 0) {
      add_to_step(output_grads, segment.last_step(),
                  static_cast<const T*>(args.last_output) + channels.first);
    }

    // Summarise what the segment does to the cell, and to the gradient that comes back through it.
    Gates gates[Steps][Width];
    Vector decay;
    Vector cell_gain;
    Vector grad_gain;
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Gates& step = gates[s][lane] = segment.activate(s, lane);
        decay.of[lane] = step.decay(s == 0 ? 1 : decay.of[lane]);
        cell_gain.of[lane] = step.advance(s == 0 ? 0 : cell_gain.of[lane]);
        grad_gain.of[lane] = fma(decay.of[lane], step.gate_output(output_grads[s][lane]),
                                 s == 0 ? 0 : grad_gain.of[lane]);
      }
    }
    cell_gains[scan.thread()] = cell_gain;
    scan.put(decay, grad_gain);

    // Bring the cell from the checkpoint to this segment.
    for (int back = segment.segments_since_checkpoint(); back > 0; --back) {
      decay = scan.shared(0)[scan.thread() - back * blockDim.x];
      cell_gain = cell_gains[scan.thread() - back * blockDim.x];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        cell.of[lane] = fma(decay.of[lane], cell.of[lane], cell_gain.of[lane]);
      }
    }
    Vector grad = scan.entering(tile);

    // Replay forwards for the slopes. The output gate's gradient needs nothing more.
    const Strided& layout = args.gate_grads[0];
    std::int64_t offset = segment.offset(layout);
    const auto target = [&](int gate) {
      return static_cast<T*>(args.gate_grads[gate].data) + offset;
    };
    typename Gates::Slopes slopes[Steps][Width];
#pragma unroll
    for (int s = 0; s < Steps; ++s, offset += layout.step) {
      Value output_gate_grad[Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Value before = cell.of[lane];
        cell.of[lane] = gates[s][lane].advance(before);
        slopes[s][lane] = gates[s][lane].slopes(before, cell.of[lane],
                                                static_cast<Value>(args.inverse_gate_scale),
                                                static_cast<Value>(args.forget_sign));
        output_gate_grad[lane] = output_grads[s][lane] * slopes[s][lane].of[kOutputGate];
      }
      if constexpr (Gates::kHasOutputGate) {
        segment.store(target(kOutputGate), s, output_gate_grad);
      }
    }

    // Replay backwards for the other gates.
#pragma unroll
    for (int s = Steps - 1; s >= 0; --s) {
      offset -= layout.step;
      Value gate_grads[Gates::kGates][Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Value total = grad.of[lane] + gates[s][lane].gate_output(output_grads[s][lane]);
        grad.of[lane] = gates[s][lane].decay(total);
#pragma unroll
        for (int g = 0; g < Gates::kGates; ++g) {
          gate_grads[g][lane] = total * slopes[s][lane].of[g];
        }
      }
#pragma unroll
      for (int g = 0; g < Gates::kGates; ++g) {
        if (g != kOutputGate) {
          segment.store(target(g), s, gate_grads[g]);
        }
      }
    }
  }
  scan.store_carry();
}

}  // namespace torchqrnn::ops::cuda
