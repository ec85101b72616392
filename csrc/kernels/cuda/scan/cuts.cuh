// Where a segment's steps are stored, and before which of them the cell starts anew.
#pragma once

#include "kernels/cuda/common/access.cuh"
#include "kernels/cuda/scan/launch_plan.h"

namespace torchqrnn::kernels::cuda {

/// A cut is a reset, or the step that opens a sequence of a ragged batch. Each is a bit per step.
/// What `C` rules out folds away when the kernel is compiled.
template <Cuts C, int Steps>
class SegmentCuts {
 public:
  /// Comes before the gates are loaded: it says where they are, and its own small loads should not
  /// queue behind theirs. The row's valid steps [begin, end) count from the segment's first. They
  /// lie in [0, Steps], or one step outside where the row goes on.
  __device__ __forceinline__ void request(const Sequences& args, std::int64_t first_step,
                                          std::int64_t b, int begin, int end) {
    first_place_ = first_step;
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      hops_[s] = 1;
      flags_[s] = 0;
    }
    if (is_ragged(args)) {
      read_tokens(args, first_step, begin, end);
    }
    if (C == Cuts::Resets || (C == Cuts::Any && args.resets.data != nullptr)) {
      request_resets(args, first_step, b, begin, end);
    }
  }

  /// Comes after the gates' loads are issued, so that it waits along with them.
  __device__ __forceinline__ void receive(const Sequences& args) {
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      resets_ |= static_cast<unsigned>(flags_[s] != 0) << s;
    }
    // Going backwards, the flag before an opening step is another sequence's.
    resets_ &= args.reverse != 0 ? ~opens_ : ~0U;
  }

  __device__ __forceinline__ std::int64_t first_place() const { return first_place_; }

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
  static __device__ __forceinline__ bool is_ragged(const Sequences& args) {
    return C == Cuts::Any && args.is_ragged();
  }

  __device__ __forceinline__ void read_tokens(const Sequences& args, std::int64_t first_step,
                                              int begin, int end) {
    const int direction = args.reverse != 0 ? -1 : 1;
    const std::int64_t first_token = args.token(first_step);
    unsigned places[Steps];
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      places[s] = load_or_zero<4>(args.tokens.places + first_token + s * direction, s < end);
    }
    // The owners of the steps from the one before the segment to the one after it.
    unsigned owners[Steps + 2];
#pragma unroll
    for (int s = -1; s <= Steps; ++s) {
      owners[s + 1] = load_or_zero<4>(args.tokens.owners + first_token + s * direction,
                                      s >= 0 ? s < end : begin < 0 && end > 0);
    }

    const auto last = static_cast<unsigned>(args.steps - 1);
    first_place_ = min(places[0], last);
#pragma unroll
    for (int s = 0; s + 1 < Steps; ++s) {
      hops_[s] = static_cast<int>(min(places[s + 1], last) - min(places[s], last));
    }
    // Bit s is set if one sequence ends before step s, or another begins at it.
    unsigned seams = static_cast<unsigned>(begin == 0) | 1U << max(end, 0);
#pragma unroll
    for (int s = 0; s <= Steps; ++s) {
      seams |= static_cast<unsigned>(owners[s] != owners[s + 1]) << s;
    }
    const unsigned valid = (1U << min(max(end, 0), Steps)) - 1;
    opens_ = seams & valid;
    closes_ = seams >> 1 & valid;
  }

  /// `Sequences::is_reset` for each step, with all the loads in flight together.
  __device__ __forceinline__ void request_resets(const Sequences& args, std::int64_t first_step,
                                                 std::int64_t b, int begin, int end) {
    const int behind = static_cast<int>(args.reverse);
    // The flag of step s is stored with step s − behind.
    std::int64_t place = first_place_ - behind;
    if (is_ragged(args) && behind != 0 && begin < 0 && end > 0) {
      place = args.place(first_step - 1);
    }
    const int first_hop = is_ragged(args) ? static_cast<int>(first_place_ - place) : 1;
    const std::uint8_t* flag = args.resets.at<std::uint8_t>(place, b, 0);
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      flags_[s] = load_or_zero<1>(flag, begin + behind <= s && s < end);
      flag +=
          (behind == 0 ? hops_[s] : (s == 0 ? first_hop : hops_[max(s - 1, 0)])) * args.resets.step;
    }
  }

  std::int64_t first_place_;
  int hops_[Steps];
  unsigned flags_[Steps];
  unsigned resets_ = 0;
  unsigned opens_ = 0;
  unsigned closes_ = 0;
};

}  // namespace torchqrnn::kernels::cuda
