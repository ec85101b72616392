// From gates to outputs: state each output as a map of the cell that enters its run, carry the
// cells through the tile, and apply the maps.
#pragma once

#include "kernels/cuda/sm90/carry.cuh"
#include "kernels/cuda/sm90/staging.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename T, typename R, bool HasResets>
struct ForwardEpilogue {
  using Work = Fragment<T, R, HasResets>;
  static constexpr bool kBackward = false;

  Work work;

  __device__ __forceinline__ ForwardEpilogue(const LayerArgs& args, const Job& job)
      : work(args, job) {}

  __device__ __forceinline__ void finish(typename Shared<T, R>::Sums& sums) {
    Carry<false, Work> carry(work);
    typename Work::Activated gates[Work::kValues];
    work.activate(sums, gates);
    Map maps[kRuns];
    float weights[Work::kValues];
    float outputs[Work::kValues];
#pragma unroll
    for (int i = 0; i < Work::kValues; ++i) {
      Map& map = maps[i % kRuns];
      map.decay = gates[i].decay(map.decay);
      map.gain = gates[i].advance(work.is_reset(i % kRuns, i / kRuns) ? 0 : map.gain);
      weights[i] = gates[i].gate_output(map.decay);
      outputs[i] = gates[i].gate_output(map.gain);
    }

    const Staging<Work> staging(work);
    const auto rows = staging.look_up_rows();
    float cells[kRuns];
    carry.enter(maps, cells);
    if (work.args.checkpoints != nullptr) {
      work.checkpoint() = {cells[0], cells[1], cells[2], cells[3]};
    }
#pragma unroll
    for (int i = 0; i < Work::kValues; ++i) {
      if (!work.is_reset_by(i % kRuns, i / kRuns)) {
        outputs[i] = fmaf(weights[i], cells[i % kRuns], outputs[i]);
      }
    }
    staging.put(outputs);
    staging.sync();
    staging.store(work.direction().output, rows);

    if (work.has_end(0, Segment::kCloses) || work.has_end(1, Segment::kCloses)) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        store_leaving<false>(work, run, maps[run](cells[run]));
        if (work.has_state(run, Segment::kCloses)) {
          static_cast<T*>(work.direction().last_output)[work.state(run)] =
              work.steps(run) > 0 ? staging.at(run, work.steps(run) - 1) : T(0.0F);
        }
      }
    }
  }
};

}  // namespace torchqrnn::kernels::cuda::sm90
