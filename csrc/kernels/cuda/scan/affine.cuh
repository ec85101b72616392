// The effect of some steps on a value: the map c ↦ decay·c + gain.
#pragma once

#include <cstring>
#include <type_traits>

namespace torchqrnn::kernels::cuda {

/// With `HasCuts`, steps that hold a cut forget c altogether. A decay of zero would let a NaN
/// through, so theirs is a mark: a signalling NaN, which no arithmetic produces.
template <typename Value, bool HasCuts>
struct Affine {
  using Word = std::conditional_t<sizeof(Value) == 8, unsigned long long, unsigned>;
  static constexpr auto kMark =
      static_cast<Word>(sizeof(Value) == 8 ? 0xFFF0000000000001ULL : 0xFF800001ULL);

  static __device__ __forceinline__ Value forgetting() {
    const Word bits = kMark;
    Value decay;
    memcpy(&decay, &bits, sizeof decay);
    return decay;
  }

  static __device__ __forceinline__ bool forgets(Value decay) {
    Word bits;
    memcpy(&bits, &decay, sizeof bits);
    return HasCuts && bits == kMark;
  }

  static __device__ __forceinline__ Value apply(Value decay, Value gain, Value value) {
    return forgets(decay) ? gain : fma(decay, value, gain);
  }

  /// The decay of one map after another.
  static __device__ __forceinline__ Value chain(Value first, Value second) {
    return forgets(first) || forgets(second) ? forgetting() : first * second;
  }
};

}  // namespace torchqrnn::kernels::cuda
