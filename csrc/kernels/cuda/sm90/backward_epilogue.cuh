// From the gradient of a stage's output to those of its gates. It carries the cells' gradients
// backwards through the saved gates, and then replays the cells forwards.
//
// A first stage's output is read by the second stage's window, so its gradient is a GEMM over the
// gradients dG of that stage's gates. The sums then come in two parts, one for each tap: dG[t]·W₀
// belongs to cell t, and dG[t]·W₁ to cell t − 1. The second part travels back one step, just as the
// gradient of the recurrence does. So the scan takes it along, stops it at a reset, and at a
// sequence's start hands it to the first cell.
//
// Both passes are loops over slices of steps. Unrolled, they would not fit the instruction cache.
#pragma once

#include "kernels/cuda/sm90/carry.cuh"
#include "kernels/cuda/sm90/gate_grads.cuh"
#include "kernels/cuda/sm90/saved.cuh"
#include "kernels/cuda/sm90/staging.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename T, typename R, bool HasResets, bool FollowsGemm>
struct BackwardEpilogue {
  using Work = Fragment<T, R, HasResets>;
  using Sums = typename Shared<T, R>::Sums;
  using Cell = typename Work::Cell;
  static constexpr int kRuns = Work::kRuns;
  static constexpr bool kBackward = true;
  static_assert(!FollowsGemm || (R::kGates == kCellTaps && R::kOutputGate == kNoGate),
                "The taps take the place of the gates in the main loop, and read the cell itself.");

  Work work;

  /// What it needs from memory arrives during the GEMM.
  __device__ __forceinline__ BackwardEpilogue(const LayerArgs& args, const Job& job)
      : work(args, job) {
    Saved(work).prefetch();
    if (has_output_grad()) {
      staging().begin_load(work.direction().output, staging().look_up_rows());
    }
    work.find_stopped_pairs();
  }

  /// The transposed weights have a block of padded rows for each tap.
  static int weight_row(int tap, int unit, const LayerArgs& args) {
    constexpr int kChunk = Shared<T, R>::kChunkElements;
    return tap * static_cast<int>(ceil_div(args.units, kChunk)) * kChunk + unit;
  }

  __device__ __forceinline__ void start(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < R::kGates * Work::kValues; ++i) {
      sums[i / Work::kValues][i % Work::kValues] = 0;
    }
    hold(sums);
  }

  __device__ __forceinline__ void finish(Sums& sums) const {
    const Saved saved(work);
    Slice slice = saved.load(kSlices - 1);
    Carry<true, Work> carry(work);
    if (has_output_grad()) {
      staging().finish_load();
      add_last_output_grads();
    }
    Cell sent_back[kRuns] = {};
    if constexpr (FollowsGemm) {
      join_taps(sums, sent_back);
    }

    // For each slice, an affine map from the gradient that enters its run to the one that reaches
    // its last step. Registers cannot be indexed at run time, so the loop pushes them on a stack.
    Map<Cell> reaching[kSlices][kRuns];
    Map<Cell> maps[kRuns];
#pragma unroll 1
    for (int index = kSlices - 1; index >= 0; --index) {
      const Slice next = saved.load(max(index - 1, 0));
      push(reaching, maps);
      extend_maps(saved, slice, index * kSliceSteps, maps);
      slice = next;
    }
    slice = saved.load(0);
    Cell cells[kRuns];
    saved.load_cells(cells);
    Cell entering[kRuns];
#pragma unroll
    for (int run = 0; FollowsGemm && run < kRuns; ++run) {
      maps[run].gain = maps[run].gain + sent_back[run];
    }
    carry.enter(maps, entering);
    if (work.has_end(0, Segment::kOpens) || work.has_end(1, Segment::kOpens)) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        store_leaving<true>(work, run, maps[run](entering[run]));
      }
    }

    Cell grads[kSlices][kRuns];
#pragma unroll
    for (int i = 0; i < kSlices * kRuns; ++i) {
      const Map<Cell>& map = reaching[i / kRuns][i % kRuns];
      grads[i / kRuns][i % kRuns] = work.is_reset_from(i % kRuns, (i / kRuns + 1) * kSliceSteps)
                                        ? map.gain
                                        : map(entering[i % kRuns]);
    }
    GateGrads gate_grads(work);
#pragma unroll 1
    for (int index = 0; index < kSlices; ++index) {
      const Slice next = saved.load(min(index + 1, kSlices - 1));
      replay(saved, slice, index * kSliceSteps, grads[0], cells, gate_grads);
      pop(grads);
      slice = next;
    }
    gate_grads.store_bias_grads();
    if (FollowsGemm && has_output_grad()) {
      // The next job loads into the same buffer.
      staging().sync();
    }
  }

 private:
  using Slice = typename Saved<Work>::Slice;
  static constexpr int kSlices = Saved<Work>::kSlices;

  __device__ __forceinline__ Staging<Work> staging() const { return Staging<Work>(work); }

  /// A first stage has one only in a GRU, whose output holds its cells.
  __device__ __forceinline__ bool has_output_grad() const {
    return !FollowsGemm || work.direction().output.data != nullptr;
  }

  template <typename Value>
  static __device__ __forceinline__ void push(Value (&stack)[kSlices][kRuns],
                                              const Value (&top)[kRuns]) {
#pragma unroll
    for (int i = kSlices * kRuns - 1; i >= 0; --i) {
      stack[i / kRuns][i % kRuns] =
          i < kRuns ? top[i % kRuns] : stack[max(i / kRuns - 1, 0)][i % kRuns];
    }
  }

  template <typename Value>
  static __device__ __forceinline__ void pop(Value (&stack)[kSlices][kRuns]) {
#pragma unroll
    for (int i = kRuns; i < kSlices * kRuns; ++i) {
      stack[i / kRuns - 1][i % kRuns] = stack[i / kRuns][i % kRuns];
    }
  }

  __device__ __forceinline__ void add_last_output_grads() const {
    const auto* addends = static_cast<const T*>(work.direction().last_output);
    if (addends == nullptr) {
      return;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (work.has_state(run, Segment::kCloses) && work.steps(run) > 0) {
        const int last = work.steps(run) - 1;
        store_cell(
            &staging().at(run, last),
            staging().get(run, last) + load_cell<Cell>(addends + work.state(run), work.is_whole()),
            true);
      }
    }
  }

  /// Puts each output's whole gradient in the staging buffer. What a run's first step sends to the
  /// cell before it goes into `sent_back`.
  __device__ __forceinline__ void join_taps(Sums& sums, Cell (&sent_back)[kRuns]) const {
    const auto add = [&](int run, int step, const Cell& addend) {
      Work::set(sums[0], run, step, Work::get(sums[0], run, step) + addend);
    };
#pragma unroll
    for (int i = 0; i < kRuns * Work::kSteps; ++i) {
      const int run = i % kRuns;
      const int step = i / kRuns;
      const Cell sent = work.is_reset(run, step) ? Cell{} : Work::get(sums[1], run, step);
      if (step == 0) {
        sent_back[run] = sent;
      } else {
        add(run, step - 1, sent);
      }
    }
    if (has_output_grad()) {
#pragma unroll
      for (int i = 0; i < kRuns * Work::kSteps; ++i) {
        add(i % kRuns, i / kRuns, staging().get(i % kRuns, i / kRuns));
      }
    }
    // Single units of half precision are put by other lanes than those that get them.
    __syncwarp();
    staging().put(sums[0]);
    __syncwarp();
  }

  /// Takes each run's map back through a slice's steps.
  __device__ __forceinline__ void extend_maps(const Saved<Work>& saved, const Slice& slice,
                                              int first_step, Map<Cell> (&maps)[kRuns]) const {
#pragma unroll
    for (int i = kRuns * kSliceSteps - 1; i >= 0; --i) {
      const int run = i % kRuns;
      const int step = first_step + i / kRuns;
      const auto gates = saved.activate(slice, run, first_step, i / kRuns);
      const Cell total = maps[run].gain + gates.gate_output(staging().get(run, step));
      maps[run] = {gates.decay_back(maps[run].decay),
                   work.is_reset(run, step) ? Cell{} : gates.decay_back(total)};
    }
  }

  /// Takes `cells` through a slice's steps, and stores the gates' gradients. `reaching` are the
  /// gradients that come from later steps.
  __device__ __forceinline__ void replay(const Saved<Work>& saved, const Slice& slice,
                                         int first_step, const Cell (&reaching)[kRuns],
                                         Cell (&cells)[kRuns], GateGrads<Work>& gate_grads) const {
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const int4 rows = gate_grads.look_up_rows(s, first_step);
      float grads[R::kGates][kSliceSteps][2];
#pragma unroll
      for (int run = s; run < kRuns; run += 2) {
        typename Work::Activated gates[kSliceSteps];
        Cell output_grads[kSliceSteps];
        Cell totals[kSliceSteps];
        Cell grad = reaching[run];
#pragma unroll
        for (int i = kSliceSteps - 1; i >= 0; --i) {
          gates[i] = saved.activate(slice, run, first_step, i);
          output_grads[i] = staging().get(run, first_step + i);
          totals[i] = grad + gates[i].gate_output(output_grads[i]);
          grad = work.is_reset(run, first_step + i) ? Cell{} : gates[i].decay_back(totals[i]);
        }
#pragma unroll
        for (int i = 0; i < kSliceSteps; ++i) {
          const Cell before = work.is_reset(run, first_step + i) ? Cell{} : cells[run];
          cells[run] = gates[i].advance(before);
          const auto slopes = gates[i].slopes(
              {before, cells[run], work.args.inverse_gate_scale, work.args.forget_sign});
#pragma unroll
          for (int g = 0; g < R::kGates; ++g) {
            const Cell own = slopes.grad(g, g == R::kOutputGate ? output_grads[i] : totals[i]);
            memcpy(&grads[g][i][run / 2], &own, sizeof own);
          }
        }
      }
      gate_grads.store(rows, grads);
    }
  }
};

}  // namespace torchqrnn::kernels::cuda::sm90
