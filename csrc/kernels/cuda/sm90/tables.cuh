// What a kernel finds in its workspace. The tables reduce every layout to row numbers, so the
// layer's kernel knows nothing of lengths, packing, reversal or what a window may see.
#pragma once

#include "kernels/cuda/common/lookback_slot.cuh"
#include "kernels/cuda/sm90/launch.h"

namespace torchqrnn::kernels::cuda::sm90 {

class Tables {
 public:
  __device__ __forceinline__ explicit Tables(const LayerArgs& args)
      : tiling_(args.tiling), words_(args.tables), progress_(args.progress) {}

  /// The counter starts as all ones, like the slots.
  __device__ __forceinline__ unsigned draw_ticket() const { return atomicAdd(progress_, 1) + 1; }

  /// The values that leave a job, one for each unit.
  __device__ __forceinline__ LookbackSlot<float>* slots(int tile, int column) const {
    return reinterpret_cast<LookbackSlot<float>*>(progress_) +
           (Tiling::kLookback + (tile * tiling_.columns() + column) * kColumnUnits);
  }

  __device__ __forceinline__ Segment* segments(int direction) const {
    return reinterpret_cast<Segment*>(words_) + direction * tiling_.segments();
  }

  /// Each token's own row. Padding has the complement of its row.
  __device__ __forceinline__ std::int32_t* rows(int direction) const {
    return words_ + (tiling_.rows_word() + direction * (tiling_.taps + 1) * tiling_.tokens());
  }

  /// The row that each token reads at a tap. Negative ones count back from the history's end.
  __device__ __forceinline__ std::int32_t* sources(int direction, int tap) const {
    return rows(direction) + (tap + 1) * tiling_.tokens();
  }

 private:
  const Tiling& tiling_;
  std::int32_t* words_;
  std::int32_t* progress_;
};

}  // namespace torchqrnn::kernels::cuda::sm90
