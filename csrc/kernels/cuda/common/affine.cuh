// The effect of some steps on a value: the map c ↦ decay·c + gain.
#pragma once

#include <cuda/std/bit>
#include <type_traits>

namespace torchqrnn::kernels::cuda {

/// With `HasCuts`, steps that hold a cut forget c altogether. A decay of zero would let a NaN
/// through, so theirs is marked by its sign: f lies in [0, 1], and no other decay is negative.
///
/// A whole block waits while one thread applies these in turn. Masks keep that walk short, where
/// comparisons would queue for the few predicate registers.
template <typename Value, bool HasCuts>
class Affine {
 public:
  static __device__ __forceinline__ Value forgetting() { return -Value(0); }

  static __device__ __forceinline__ Value apply(Value decay, Value gain, Value value) {
    return fma(decay, HasCuts ? value_of(bits_of(value) & ~marks(bits_of(decay))) : value, gain);
  }

  /// The decay of one map after another.
  static __device__ __forceinline__ Value chain(Value first, Value second) {
    const Word cut = HasCuts ? marks(bits_of(first) | bits_of(second)) : 0;
    return value_of((bits_of(first * second) & ~cut) | (bits_of(forgetting()) & cut));
  }

 private:
  using Word = std::conditional_t<sizeof(Value) == 8, long long, int>;

  /// All ones if the sign is set.
  static __device__ __forceinline__ Word marks(Word bits) { return bits >> (8 * sizeof(Word) - 1); }

  static __device__ __forceinline__ Word bits_of(Value value) {
    return ::cuda::std::bit_cast<Word>(value);
  }
  static __device__ __forceinline__ Value value_of(Word bits) {
    return ::cuda::std::bit_cast<Value>(bits);
  }
};

}  // namespace torchqrnn::kernels::cuda
