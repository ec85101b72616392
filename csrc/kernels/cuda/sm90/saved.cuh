// What a thread of forward leaves for the same thread of backward: the cells that enter its runs,
// and its gates. They lie in memory as they lay in registers, so neither pass transposes them.
//
// A gate is saved as float16, which has as many digits as TF32 gave the product's operands. Its
// bias is taken out first, since rounding that would turn a pair by the same wrong angle at every
// step.
#pragma once

#include "kernels/cuda/sm90/fragment.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// Backward reads a segment's gates in slices of this many steps.
inline constexpr int kSliceSteps = 4;

/// This moves float16's range to where the products matter, from 1e-6 to 1,000. A larger one
/// becomes infinite, which changes nothing, since it has saturated every activation.
inline constexpr float kSavedScale = 64;

template <typename Work>
class Saved {
  using R = typename Work::Rule;
  using Cell = typename Work::Cell;

 public:
  static constexpr int kSlices = Work::kSteps / kSliceSteps;

  /// For each segment and gate, the two units of each step.
  struct Slice {
    Packed<__half, 2 * kSliceSteps> of[2][R::kGates];
  };

  __device__ __forceinline__ explicit Saved(const Work& work) : work_(work) {
    const std::int64_t job = work.job.tile * work.args.tiling.columns() + work.job.column;
    first_ =
        reinterpret_cast<uint4*>(work.args.saved + job * saved_floats(R::kGates)) + group_thread();
#pragma unroll
    for (int i = 0; i < 2 * R::kGates; ++i) {
      // A bias that would overflow stays in the gate, since taking it out would leave NaN.
      biases_[i / 2][i % 2] =
          isfinite(kSavedScale * work.bias(i / 2, i % 2)) ? work.bias(i / 2, i % 2) : 0;
    }
  }

  __device__ __forceinline__ void store_gates(const typename Work::Memory::Sums& sums) const {
#pragma unroll
    for (int chunk = 0; chunk < kSlices * kSliceChunks; ++chunk) {
      const int gate = chunk % R::kGates;
      float products[2 * kSliceSteps];
#pragma unroll
      for (int i = 0; i < 2 * kSliceSteps; ++i) {
        const int step = chunk / kSliceChunks * kSliceSteps + i / 2;
        products[i] = fma(sums[gate][Work::index(chunk / R::kGates % 2, step, i % 2)], kSavedScale,
                          -kSavedScale * biases_[gate][i % 2]);
      }
      const auto [words] = Packed<__half, 2 * kSliceSteps>::round(products);
      __stcs(first_ + (1 + chunk) * kGroupThreads, uint4{words[0], words[1], words[2], words[3]});
    }
  }

  __device__ __forceinline__ void store_cells(const Cell (&cells)[Work::kRuns]) const {
    uint4 all;
    memcpy(&all, cells, sizeof all);
    *first_ = all;
  }

  /// Asks L2 for all that the job saved.
  __device__ __forceinline__ void prefetch() const {
    if (group_thread() == 0) {
      prefetch_to_l2(first_, saved_floats(R::kGates) * sizeof(float));
    }
  }

  __device__ __forceinline__ void load_cells(Cell (&cells)[Work::kRuns]) const {
    const uint4 all = __ldg(first_);
    memcpy(cells, &all, sizeof all);
  }

  __device__ __forceinline__ Slice load(int slice) const {
    Slice loaded;
#pragma unroll
    for (int i = 0; i < kSliceChunks; ++i) {
      const uint4 words = __ldg(first_ + (1 + slice * kSliceChunks + i) * kGroupThreads);
      memcpy(&loaded.of[i / R::kGates][i % R::kGates], &words, sizeof words);
    }
    return loaded;
  }

  /// Activates step `first_step + i` of a run, from the slice that starts at `first_step`.
  __device__ __forceinline__ typename Work::Activated activate(const Slice& slice, int run,
                                                               int first_step, int i) const {
    return work_.activate(run, first_step + i, [&](int gate, int u) {
      return fma(slice.of[run % 2][gate][2 * i + run / 2 + u], 1 / kSavedScale,
                 biases_[gate][run / 2 + u]);
    });
  }

 private:
  static constexpr int kSliceChunks = sizeof(Slice) / kChunkBytes;
  static_assert((1 + kSlices * kSliceChunks) * kGroupThreads * kChunkBytes ==
                saved_floats(R::kGates) * sizeof(float));

  const Work& work_;
  uint4* first_;
  float biases_[R::kGates][2];
};

}  // namespace torchqrnn::kernels::cuda::sm90
