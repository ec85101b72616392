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
  using Gates = typename Work::Activated[Work::kValues];
  static constexpr bool kBackward = true;

  Work work;

  /// The output's gradient arrives during the product.
  __device__ __forceinline__ BackwardEpilogue(const LayerArgs& args, const Job& job)
      : work(args, job) {
    staging().begin_load(work.direction().output, staging().look_up_rows());
  }

  __device__ __forceinline__ void finish(Sums& sums) {
    staging().finish_load();
    add_last_output_grads();
    Carry<true, Work> carry(work);
    Gates gates;
    work.activate(sums, gates);

    // Only the steps before a run's first reset send a gradient to earlier ones.
    Map maps[kRuns];
#pragma unroll
    for (int i = 0; i < Work::kValues; ++i) {
      const int run = i % kRuns;
      Map& map = maps[run];
      map.decay = gates[i].decay(map.decay);
      if (!work.is_reset_by(run, i / kRuns)) {
        map.gain = fmaf(map.decay, gates[i].gate_output(output_grad(run, i / kRuns)), map.gain);
      }
    }
    const auto checkpoint = Packed<float, kRuns>::load(&work.checkpoint().x, true);
    float grads[kRuns];
    carry.enter(maps, grads);

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      grads[run] = replay(run, gates, checkpoint[run], grads[run], sums);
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
      staging().put(sums[g]);
      staging().sync();
      staging().store(work.direction().gate_grads, rows, g * work.args.units);
    }
    staging().sync();
  }

 private:
  __device__ __forceinline__ Staging<Work> staging() const { return Staging<Work>(work); }

  __device__ __forceinline__ float output_grad(int run, int step) const {
    return static_cast<float>(staging().at(run, step));
  }

  __device__ __forceinline__ void add_last_output_grads() const {
    const auto* addends = static_cast<const T*>(work.direction().last_output);
    if (addends == nullptr) {
      return;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (work.has_state(run, Segment::kCloses) && work.steps(run) > 0) {
        T& grad = staging().at(run, work.steps(run) - 1);
        grad = T(static_cast<float>(grad) + static_cast<float>(addends[work.state(run)]));
      }
    }
  }

  /// One run at a time, since the registers hold the cells of only one. Returns the gradient that
  /// leaves it.
  __device__ __forceinline__ float replay(int run, const Gates& gates, float cell, float grad,
                                          Sums& gate_grads) const {
    float before[Work::kSteps];
#pragma unroll
    for (int step = 0; step < Work::kSteps; ++step) {
      before[step] = work.is_reset(run, step) ? 0 : cell;
      cell = gates[kRuns * step + run].advance(before[step]);
    }
#pragma unroll
    for (int step = Work::kSteps - 1; step >= 0; --step) {
      const int i = kRuns * step + run;
      const auto slopes = gates[i].slopes({before[step], gates[i].advance(before[step]),
                                           work.args.inverse_gate_scale, work.args.forget_sign});
      const float own = output_grad(run, step);
      const float total = grad + gates[i].gate_output(own);
      grad = work.is_reset(run, step) ? 0 : gates[i].decay(total);
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        gate_grads[g][i] = slopes.of[g] * (g == R::kOutputGate ? own : total);
      }
    }
    return grad;
  }

  __device__ __forceinline__ void store_bias_grads(int gate,
                                                   const float (&grads)[Work::kValues]) const {
    float runs[kRuns] = {};
#pragma unroll
    for (int i = 0; i < Work::kValues; ++i) {
      runs[i % kRuns] += grads[i];
    }
    const Rows& sums = work.direction().bias_grads;
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      float sum = runs[2 * u] + runs[2 * u + 1];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (threadIdx.x % 4 == 0 && work.exists(u) && sums.data != nullptr) {
        static_cast<float*>(sums.data)[std::int64_t{work.job.tile} * sums.pitch +
                                       gate * work.args.units + work.unit(u)] = sum;
      }
    }
  }
};

}  // namespace torchqrnn::kernels::cuda::sm90
