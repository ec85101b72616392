// The backward scan: the cells are recomputed forwards from checkpoints while their gradient is
// scanned backwards. Both obey maps with the same decay.
#pragma once

#include "kernels/cuda/scan/gate_sums.cuh"

namespace torchqrnn::kernels::cuda {

/// Adds the gradient of each sequence's last output to that of its last step.
template <typename T, typename Work, int Width, int Steps>
__device__ __forceinline__ void add_last_output_grads(const ScanArgs& args, const Work& segment,
                                                      const Channels& channels, bool is_ragged,
                                                      Packed<T, Width> (&grads)[Steps]) {
  const auto* addends = static_cast<const T*>(args.last_output);
  if (!is_ragged && segment.last_step() >= 0) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      const auto addend = static_cast<Accumulator<T>>(addends[channels.first + lane]);
      // A run-time index would move the array out of registers.
#pragma unroll
      for (int s = 0; s < Steps; ++s) {
        grads[s].set(lane, grads[s][lane] + (s == segment.last_step() ? addend : 0));
      }
    }
  }
#pragma unroll
  for (int s = 0; s < Steps; ++s) {
    if (segment.cuts.closes(s)) {
      const T* own = addends + segment.state_offset(s);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        grads[s].set(lane, grads[s][lane] + static_cast<Accumulator<T>>(own[lane]));
      }
    }
  }
}

template <typename T, typename R, int Width, int Steps, int MinBlocks, Cuts C>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_backward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Value = Accumulator<T>;
  using Vector = Lanes<Value, Width>;
  using Work = Segment<T, R, Width, Steps, C>;
  using Activated = typename Work::Activated;
  using Scan = TileScan<Value, Width, true, C>;
  Scan scan(args, tiling);
  const Channels channels(args, scan.first_channel());
  Vector* const cell_gains = scan.shared(2);
  const GateSums<R, Scan> gate_sums(scan, tiling);

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    const std::int64_t tile_in_time = tiling.tiles - 1 - tile;
    Work segment(args, channels, (tile_in_time * blockDim.y + threadIdx.y) * Steps);
    typename Work::Pack output_grads[Steps];
    Vector cell = segment.is_stored(0) ? segment.checkpoint() : Vector{};
    segment.template load<true>(args.output.data, args.output, output_grads);
    segment.load_gates();
    if (R::kPooling && args.last_output != nullptr) {
      add_last_output_grads(args, segment, channels, C == Cuts::Any && args.is_ragged(),
                            output_grads);
    }

    // Summarise what the segment does to the cell, and to the gradient that comes back through it.
    // Only the steps before the first cut send a gradient to earlier segments.
    Activated gates[Steps][Width];
    segment.activate(gates);
    Vector decay;
    Vector cell_gain{};
    Vector grad_gain{};
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      segment.restart(s, cell_gain);
      const bool reaches_back = !segment.cuts.up_to(s);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Activated& step = gates[s][lane];
        decay.of[lane] = step.decay(s == 0 ? 1 : decay.of[lane]);
        cell_gain.of[lane] = step.advance(cell_gain.of[lane]);
        if (reaches_back) {
          grad_gain.of[lane] =
              fma(decay.of[lane], step.gate_output(output_grads[s][lane]), grad_gain.of[lane]);
        }
      }
      if (reaches_back && segment.cuts.closes(s)) {
        const Vector last_cell_grad = segment.load_state(args.carry_in, s);
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
          grad_gain.of[lane] = fma(decay.of[lane], last_cell_grad.of[lane], grad_gain.of[lane]);
        }
      }
    }
    cell_gains[scan.thread()] = cell_gain;
    scan.put(decay, grad_gain, segment.cuts.any());

    // Bring the cell from the checkpoint to this segment.
    for (int back = segment.segments_since_checkpoint(); back > 0; --back) {
      decay = scan.shared(0)[scan.thread() - back * blockDim.x];
      cell_gain = cell_gains[scan.thread() - back * blockDim.x];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        cell.of[lane] = Scan::Map::apply(decay.of[lane], cell_gain.of[lane], cell.of[lane]);
      }
    }
    Vector grad = scan.entering(tile);

    // Replay forwards for the slopes. The output gate's gradient needs nothing more.
    const Strided& layout = args.gate_grads[0];
    std::int64_t offset = segment.offset(layout);
    const auto target = [&](int gate) {
      return static_cast<T*>(args.gate_grads[gate].data) + offset;
    };
    typename Activated::Slopes slopes[Steps][Width];
    Vector sums[R::kGates] = {};
#pragma unroll
    for (int s = 0; s < Steps; offset += segment.stride(layout, s++)) {
      segment.restart(s, cell);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Value before = cell.of[lane];
        cell.of[lane] = gates[s][lane].advance(before);
        slopes[s][lane] = gates[s][lane].slopes({before, cell.of[lane],
                                                 static_cast<Value>(args.inverse_gate_scale),
                                                 static_cast<Value>(args.forget_sign)});
      }
      if constexpr (R::kOutputGate != kNoGate) {
        Value output_gate_grad[Width];
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
          output_gate_grad[lane] = output_grads[s][lane] * slopes[s][lane].of[R::kOutputGate];
        }
        segment.store(target(R::kOutputGate), s, output_gate_grad);
        gate_sums.add_step(sums[R::kOutputGate], output_gate_grad, segment.is_valid(s));
      }
    }
    if constexpr (R::kOutputGate != kNoGate) {
      gate_sums.add_segment(R::kOutputGate, sums[R::kOutputGate]);
    }

    // Replay backwards for the other gates.
#pragma unroll
    for (int s = Steps - 1; s >= 0; --s) {
      offset -= segment.stride(layout, s);
      if (segment.cuts.closes(s)) {
        grad = segment.load_state(args.carry_in, s);
      }
      Value gate_grads[R::kGates][Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Value total = grad.of[lane] + gates[s][lane].gate_output(output_grads[s][lane]);
        grad.of[lane] = segment.cuts.is_reset(s) ? 0 : gates[s][lane].decay(total);
#pragma unroll
        for (int g = 0; g < R::kGates; ++g) {
          gate_grads[g][lane] = total * slopes[s][lane].of[g];
        }
      }
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        if (g != R::kOutputGate) {
          segment.store(target(g), s, gate_grads[g]);
          gate_sums.add_step(sums[g], gate_grads[g], segment.is_valid(s));
        }
      }
      // The step before this one closes another sequence, and so takes a gradient of its own.
      if (segment.cuts.opens(s)) {
        *reinterpret_cast<Vector*>(static_cast<Value*>(args.carry_out) + segment.state_offset(s)) =
            grad;
      }
    }
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      if (g != R::kOutputGate) {
        gate_sums.add_segment(g, sums[g]);
      }
    }
  }
  scan.store_carry();
  gate_sums.store(args, channels);
}

}  // namespace torchqrnn::kernels::cuda
