// From recomputed gates to their gradients. The cells come from forward's checkpoints, and their
// gradient is carried backwards.
#pragma once

#include "kernels/cuda/sm90/carry.cuh"
#include "kernels/cuda/sm90/staging.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename T, typename R, bool HasResets>
struct BackwardEpilogue {
  using Work = Fragment<T, R, HasResets>;
  using Sums = typename Shared<T, R>::Sums;
  using Cell = typename Work::Cell;
  static constexpr int kRuns = Work::kRuns;
  static constexpr bool kBackward = true;
  using Gates = typename Work::Activated[kRuns * Work::kSteps];
  /// The registers cannot hold four gates, nor all that a turn's become, so those are activated
  /// again.
  static constexpr bool kKeepsGates = !R::kTurns && R::kGates < 4;

  Work work;

  /// The output's gradient arrives during the GEMM.
  __device__ __forceinline__ BackwardEpilogue(const LayerArgs& args, const Job& job)
      : work(args, job) {
    staging().begin_load(work.direction().output, staging().look_up_rows());
  }

  __device__ __forceinline__ void finish(Sums& sums) {
    staging().finish_load();
    add_last_output_grads();
    Carry<true, Work> carry(work);

    // Only the steps before a run's first reset send a gradient to earlier ones.
    Map<Cell> maps[kRuns];
    Gates kept;
#pragma unroll
    for (int i = 0; i < kRuns * Work::kSteps; ++i) {
      const int run = i % kRuns;
      const auto gates = kept[i] = work.activate(sums, run, i / kRuns);
      Map<Cell>& map = maps[run];
      map.decay = gates.decay_back(map.decay);
      if (!work.is_reset_by(run, i / kRuns)) {
        map.gain = multiply_add<Math<T>>(
            map.decay, gates.gate_output(staging().get(run, i / kRuns)), map.gain);
      }
    }
    const auto checkpoint = Packed<float, 4>::load(&work.checkpoint().x, true);
    Cell grads[kRuns];
    carry.enter(maps, grads);
    // Keeps the compiler from holding on to a turn's activated gates.
    if constexpr (R::kTurns) {
      hold(sums);
    }

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Cell first = by_unit<Cell>([&](int u) { return checkpoint[run * R::kUnits + u]; });
      grads[run] = replay(run, kept, first, grads[run], sums);
    }
    const auto rows = staging().look_up_rows();
    if (work.has_end(0, Segment::kOpens) || work.has_end(1, Segment::kOpens)) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        store_leaving<true>(work, run, grads[run]);
      }
    }
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      store_bias_grads(g, sums[g]);
      staging().sync();
      staging().put(sums[g], is_shared<R>(g));
      staging().sync();
      staging().store(work.direction().gate_grads, rows, g * work.args.units, is_shared<R>(g));
    }
    staging().sync();
  }

 private:
  __device__ __forceinline__ Staging<Work> staging() const { return Staging<Work>(work); }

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

  /// One run at a time, since the registers hold the cells of only one. Returns the gradient that
  /// leaves it, and puts the gates' in the place of their sums.
  __device__ __forceinline__ Cell replay(int run, const Gates& kept, Cell cell, Cell grad,
                                         Sums& sums) const {
    typename Work::Activated gates[Work::kSteps];
    Cell before[Work::kSteps];
#pragma unroll
    for (int step = 0; step < Work::kSteps; ++step) {
      gates[step] = kKeepsGates ? kept[kRuns * step + run] : work.activate(sums, run, step);
      before[step] = work.is_reset(run, step) ? Cell{} : cell;
      cell = gates[step].advance(before[step]);
    }
#pragma unroll
    for (int step = Work::kSteps - 1; step >= 0; --step) {
      const auto slopes = gates[step].slopes({before[step], gates[step].advance(before[step]),
                                              work.args.inverse_gate_scale, work.args.forget_sign});
      const Cell output_grad = staging().get(run, step);
      const Cell total = grad + gates[step].gate_output(output_grad);
      grad = work.is_reset(run, step) ? Cell{} : gates[step].decay_back(total);
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        Work::set(sums[g], run, step, slopes.grad(g, g == R::kOutputGate ? output_grad : total));
      }
    }
    return grad;
  }

  __device__ __forceinline__ void store_bias_grads(int gate,
                                                   const float (&grads)[Work::kValues]) const {
    float runs[4] = {};
#pragma unroll
    for (int i = 0; i < Work::kValues; ++i) {
      runs[i % 4] += grads[i];
    }
    const Rows& sums = work.direction().bias_grads;
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      float sum = runs[2 * u] + runs[2 * u + 1];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (threadIdx.x % 4 == 0 && work.exists(u) && sums.data != nullptr) {
        static_cast<float*>(sums.data)[std::int64_t{work.job.tile} * sums.pitch +
                                       gate_row<R>(gate, work.unit(u), work.args.units)] =
            bias_grad<R>(gate, work.unit(u), sum);
      }
    }
  }
};

}  // namespace torchqrnn::kernels::cuda::sm90
