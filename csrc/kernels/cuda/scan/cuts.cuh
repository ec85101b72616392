// Where a segment's steps are stored, and before which of them the cell starts anew.
#pragma once

#include "kernels/args.h"
#include "kernels/cuda/common/access.cuh"

namespace torchqrnn::kernels::cuda {

/// One unbroken sequence per row. All of this folds away when the kernel is compiled.
struct NoCuts {
  __device__ __forceinline__ void locate(const Sequences&, std::int64_t, int) {}
  __device__ __forceinline__ void find(const Sequences&, std::int64_t, std::int64_t, Span) {}
  __device__ __forceinline__ std::int64_t first_place(std::int64_t t) const { return t; }
  __device__ __forceinline__ int hop(int) const { return 1; }
  __device__ __forceinline__ bool any() const { return false; }
  __device__ __forceinline__ bool at(int) const { return false; }
  __device__ __forceinline__ bool up_to(int) const { return false; }
  __device__ __forceinline__ bool is_reset(int) const { return false; }
  __device__ __forceinline__ bool opens(int) const { return false; }
  __device__ __forceinline__ bool closes(int) const { return false; }
};

/// A cut is a reset, or the step that opens a sequence of a ragged batch. Each is a bit per step.
template <int Steps>
class SegmentCuts {
 public:
  /// Comes before the gates are loaded, since it says where they are.
  __device__ __forceinline__ void locate(const Sequences& args, std::int64_t first_step,
                                         int steps) {
    first_place_ = first_step;
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      hops_[s] = 1;
    }
    if (args.is_ragged()) {
      unsigned places[Steps];
      const std::int32_t* source = args.tokens.places + args.token(first_step);
#pragma unroll
      for (int s = 0; s < Steps; ++s, source += direction(args)) {
        places[s] = load_or_zero<4>(source, s < steps);
      }
      const auto last = static_cast<unsigned>(args.steps - 1);
      first_place_ = min(places[0], last);
#pragma unroll
      for (int s = 0; s + 1 < Steps; ++s) {
        hops_[s] = static_cast<int>(min(places[s + 1], last) - min(places[s], last));
      }
    }
  }

  /// Comes after those loads are issued, so that it waits along with them. `valid` counts from the
  /// segment's first step, and is cut to [−1, Steps + 1].
  __device__ __forceinline__ void find(const Sequences& args, std::int64_t first_step,
                                       std::int64_t b, Span valid) {
    const auto begin = static_cast<int>(valid.begin);
    const auto end = static_cast<int>(valid.end);
    if (args.is_ragged()) {
      find_sequences(args, first_step, begin, end);
    }
    if (args.resets.data != nullptr) {
      find_resets(args, first_step, b, begin, end);
    }
  }

  __device__ __forceinline__ std::int64_t first_place(std::int64_t) const { return first_place_; }

  /// How many places lie between step `s` and the next.
  __device__ __forceinline__ int hop(int s) const { return hops_[s]; }

  __device__ __forceinline__ bool any() const { return (resets_ | opens_) != 0; }
  __device__ __forceinline__ bool at(int s) const { return ((resets_ | opens_) & 1U << s) != 0; }
  __device__ __forceinline__ bool up_to(int s) const {
    return ((resets_ | opens_) & ((2U << s) - 1)) != 0;
  }
  __device__ __forceinline__ bool is_reset(int s) const { return (resets_ & 1U << s) != 0; }
  __device__ __forceinline__ bool opens(int s) const { return (opens_ & 1U << s) != 0; }
  __device__ __forceinline__ bool closes(int s) const { return (closes_ & 1U << s) != 0; }

 private:
  static __device__ __forceinline__ int direction(const Sequences& args) {
    return args.reverse != 0 ? -1 : 1;
  }

  __device__ __forceinline__ void find_sequences(const Sequences& args, std::int64_t first_step,
                                                 int begin, int end) {
    // The owners of the steps from the one before the segment to the one after it.
    unsigned owners[Steps + 2];
    const std::int32_t* source = args.tokens.owners + args.token(first_step - 1);
#pragma unroll
    for (int s = -1; s <= Steps; ++s, source += direction(args)) {
      owners[s + 1] = load_or_zero<4>(source, begin <= s && s < end);
    }
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      opens_ |= static_cast<unsigned>(s < end && (s == begin || owners[s] != owners[s + 1])) << s;
      closes_ |= static_cast<unsigned>(s < end && (s + 1 == end || owners[s + 1] != owners[s + 2]))
                 << s;
    }
  }

  /// `Sequences::is_reset` for each step, with all the loads in flight together.
  __device__ __forceinline__ void find_resets(const Sequences& args, std::int64_t first_step,
                                              std::int64_t b, int begin, int end) {
    const int behind = static_cast<int>(args.reverse);
    const bool reads_before = behind != 0 && begin < 0 && end > 0;
    const std::int64_t place = reads_before ? args.place(first_step - 1) : first_place_;
    unsigned flags[Steps];
    const std::uint8_t* own = args.resets.at<std::uint8_t>(first_place_, b, 0);
    const std::uint8_t* before = args.resets.at<std::uint8_t>(place, b, 0);
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      flags[s] = load_or_zero<1>(behind != 0 ? before : own, begin <= s - behind && s < end);
      before = own;
      own += hops_[s] * args.resets.step;
    }
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      resets_ |= static_cast<unsigned>(flags[s] != 0) << s;
    }
    // Going backwards, the flag before an opening step is another sequence's.
    resets_ &= behind != 0 ? ~opens_ : ~0U;
  }

  std::int64_t first_place_;
  int hops_[Steps];
  unsigned resets_ = 0;
  unsigned opens_ = 0;
  unsigned closes_ = 0;
};

}  // namespace torchqrnn::kernels::cuda
