// The backward scan: the cells are recomputed forwards from checkpoints while their gradient is
// scanned backwards. Both obey maps with the same decay, or its conjugate.
#pragma once

#include "kernels/cuda/scan/gate_sums.cuh"

namespace torchqrnn::kernels::cuda {

/// Adds the gradient of each sequence's last output to that of its last step.
template <typename T, typename Work, int Width, int Steps>
__device__ __forceinline__ void add_last_output_grads(
    const ScanArgs& args, const Work& segment, std::int64_t state, bool is_ragged,
    CellPack<T, typename Work::Cell, Width> (&grads)[Steps]) {
  using Cell = typename Work::Cell;
  if (!is_ragged && segment.last_step() >= 0) {
    const auto addends = segment.template load_cells<T>(args.last_output, state);
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      // A run-time index would move the array out of registers.
#pragma unroll
      for (int s = 0; s < Steps; ++s) {
        grads[s].set(lane,
                     grads[s].get(lane) + (s == segment.last_step() ? addends.of[lane] : Cell{}));
      }
    }
  }
#pragma unroll
  for (int s = 0; s < Steps; ++s) {
    if (segment.cuts.closes(s)) {
      const auto addends =
          segment.template load_cells<T>(args.last_output, segment.state_offset(s));
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        grads[s].set(lane, grads[s].get(lane) + addends.of[lane]);
      }
    }
  }
}

template <typename T, typename R, int Width, int Steps, int MinBlocks, Cuts C>
__global__ void __launch_bounds__(kMaxThreads, MinBlocks)
    scan_backward(const __grid_constant__ ScanArgs args, const __grid_constant__ Tiling tiling) {
  using Value = Accumulator<T>;
  using Work = Segment<T, R, Width, Steps, C>;
  using Cell = typename Work::Cell;
  using Vector = typename Work::Vector;
  using Activated = typename Work::Activated;
  using Scan = TileScan<Cell, R::kUnits, Width, true, C>;
  Scan scan(args, tiling);
  const typename Work::Own channels(args, scan.first_channel());
  const typename Work::CellConstants constants(args, channels);
  Vector* const cell_gains = scan.shared(2);
  const GateSums<R, Scan> gate_sums(scan, tiling);

  for (int tile = scan.first_tile(); tile < scan.end_tile(); ++tile) {
    const std::int64_t tile_in_time = tiling.tiles - 1 - tile;
    Work segment(args, channels, (tile_in_time * blockDim.y + threadIdx.y) * Steps);
    typename Work::Pack output_grads[Steps];
    Vector cell = segment.is_stored(0) ? segment.load_checkpoint() : Vector{};
    segment.template load<true>(args.output.data, args.output, output_grads);
    segment.load_gates();
    if (R::kPooling && args.last_output != nullptr) {
      add_last_output_grads(args, segment, channels.state(), C == Cuts::Any && args.is_ragged(),
                            output_grads);
    }

    // Summarise what the segment does to the cell, and to the gradient that comes back through it.
    // Only the steps before the first cut send a gradient to earlier segments.
    Activated gates[Steps][Width];
    segment.activate(gates, constants);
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
        decay.of[lane] = step.decay_back(s == 0 ? unity<Cell>() : decay.of[lane]);
        cell_gain.of[lane] = step.advance(cell_gain.of[lane]);
        if (reaches_back) {
          grad_gain.of[lane] = multiply_add<Math<T>>(
              decay.of[lane], step.gate_output(output_grads[s].get(lane)), grad_gain.of[lane]);
        }
      }
      if (reaches_back && segment.cuts.closes(s)) {
        const Vector last_cell_grad = segment.load_state(args.carry_in, s);
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
          grad_gain.of[lane] =
              multiply_add<Math<T>>(decay.of[lane], last_cell_grad.of[lane], grad_gain.of[lane]);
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
        cell.of[lane] =
            Scan::Map::apply(conjugate<Math<T>>(decay.of[lane]), cell_gain.of[lane], cell.of[lane]);
      }
    }
    Vector grad = scan.entering(tile);

    // Replay forwards for the slopes. The output gate's gradient needs nothing more.
    const Strided& layout = args.gate_grads[0];
    std::int64_t offset = segment.offset(layout);
    const auto target = [&](int gate) {
      return static_cast<T*>(args.gate_grads[gate].data) + offset -
             (is_shared<R>(gate) ? channels.h >> 1 : 0);
    };
    typename Activated::Slopes slopes[Steps][Width];
    Vector sums[R::kGates] = {};
#pragma unroll
    for (int s = 0; s < Steps; offset += segment.stride(layout, s++)) {
      segment.restart(s, cell);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Cell before = cell.of[lane];
        cell.of[lane] = gates[s][lane].advance(before);
        slopes[s][lane] = gates[s][lane].slopes({before, cell.of[lane],
                                                 static_cast<Value>(args.inverse_gate_scale),
                                                 static_cast<Value>(args.forget_sign)});
      }
      if constexpr (R::kOutputGate != kNoGate) {
        Cell output_gate_grad[Width];
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) {
          output_gate_grad[lane] = slopes[s][lane].grad(R::kOutputGate, output_grads[s].get(lane));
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
      Cell gate_grads[R::kGates][Width];
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const Cell total = grad.of[lane] + gates[s][lane].gate_output(output_grads[s].get(lane));
        grad.of[lane] = segment.cuts.is_reset(s) ? Cell{} : gates[s][lane].decay_back(total);
#pragma unroll
        for (int g = 0; g < R::kGates; ++g) {
          gate_grads[g][lane] = slopes[s][lane].grad(g, total);
        }
      }
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        if (g != R::kOutputGate) {
          segment.store(target(g), s, gate_grads[g], g);
          gate_sums.add_step(sums[g], gate_grads[g], segment.is_valid(s));
        }
      }
      // The step before this one closes another sequence, and so takes a gradient of its own.
      if (segment.cuts.opens(s)) {
        segment.store_cells(args.carry_out, segment.state_offset(s), grad);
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
