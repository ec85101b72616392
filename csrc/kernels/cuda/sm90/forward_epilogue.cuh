// From gates to outputs: state each output as a map of the cell that enters its run, carry the
// cells through the tile, and apply the maps.
#pragma once

#include "kernels/cuda/sm90/carry.cuh"
#include "kernels/cuda/sm90/saved.cuh"
#include "kernels/cuda/sm90/staging.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename T, typename R, bool HasResets>
struct ForwardEpilogue {
  using Work = Fragment<T, R, HasResets>;
  using Sums = typename Shared<T, R>::Sums;
  using Cell = typename Work::Cell;
  static constexpr int kRuns = Work::kRuns;
  static constexpr bool kBackward = false;

  Work work;

  __device__ __forceinline__ ForwardEpilogue(const LayerArgs& args, const Job& job)
      : work(args, job) {}

  /// The weights have a block of rows for each gate.
  static int weight_row(int gate, int unit, const LayerArgs& args) {
    return gate_row<R>(gate, unit, args.units);
  }

  __device__ __forceinline__ void start(Sums& sums) { work.start_from_biases(sums); }

  __device__ __forceinline__ void finish(Sums& sums) {
    Carry<false, Work> carry(work);
    if (work.args.saved != nullptr) {
      Saved(work).store_gates(sums);
    }
    Map<Cell> maps[kRuns];
    Cell weights[kRuns * Work::kSteps];
    Cell gains[kRuns * Work::kSteps];
#pragma unroll
    for (int i = 0; i < kRuns * Work::kSteps; ++i) {
      const auto gates = work.activate(i % kRuns, i / kRuns, [&](int g, int u) {
        return sums[g][Work::index(i % kRuns, i / kRuns, u)];
      });
      Map<Cell>& map = maps[i % kRuns];
      map.decay = gates.decay(map.decay);
      map.gain = gates.advance(work.is_reset(i % kRuns, i / kRuns) ? Cell{} : map.gain);
      weights[i] = gates.gate_output(map.decay);
      gains[i] = gates.gate_output(map.gain);
    }

    const Staging<Work> staging(work);
    const auto rows = staging.look_up_rows();
    Cell cells[kRuns];
    carry.enter(maps, cells);
    if (work.args.saved != nullptr) {
      Saved(work).store_cells(cells);
    }
    float outputs[Work::kValues];
#pragma unroll
    for (int i = 0; i < kRuns * Work::kSteps; ++i) {
      if (!work.is_reset_by(i % kRuns, i / kRuns)) {
        gains[i] = multiply_add<Math<T>>(weights[i], cells[i % kRuns], gains[i]);
      }
      Work::set(outputs, i % kRuns, i / kRuns, gains[i]);
    }
    staging.put(outputs);
    staging.sync();
    staging.store(work.direction().output, rows);

    if (work.has_end(0, Segment::kCloses) || work.has_end(1, Segment::kCloses)) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        store_leaving<false>(work, run, maps[run](cells[run]));
        if (work.has_state(run, Segment::kCloses)) {
          store_cell(static_cast<T*>(work.direction().last_output) + work.state(run),
                     work.steps(run) > 0 ? staging.get(run, work.steps(run) - 1) : Cell{},
                     work.is_whole());
        }
      }
    }
  }
};

}  // namespace torchqrnn::kernels::cuda::sm90
