// This folder holds what the CUDA kernels share, and this file the idea behind all their scans.
//
// The effect of some steps on a cell is a map c ↦ decay·c + gain, and two such maps compose to a
// third. Applying c ↦ c/2 + 1 and then c ↦ c/4 + 3 is applying c ↦ c/8 + 3.25. So threads can
// reduce their steps at the same time, before any of them knows the cell that it starts from.
#pragma once

#include <bit>
#include <type_traits>

#include "kernels/cuda/common/packed.cuh"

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
  static __device__ __forceinline__ bool forgets(Value decay) { return signbit(decay); }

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

  static __device__ __forceinline__ Word bits_of(Value value) { return std::bit_cast<Word>(value); }
  static __device__ __forceinline__ Value value_of(Word bits) { return std::bit_cast<Value>(bits); }
};

template <typename Value, bool HasCuts>
class Affine<Pair<Value, false>, HasCuts> {
  using Cell = Pair<Value, false>;
  using Unit = Affine<Value, HasCuts>;

 public:
  static __device__ __forceinline__ Cell forgetting() {
    return {Unit::forgetting(), Unit::forgetting()};
  }
  static __device__ __forceinline__ bool forgets(Cell decay) { return Unit::forgets(decay.of[0]); }

  // A pair's units decay alike.
  static __device__ __forceinline__ Cell apply(Cell decay, Cell gain, Cell value) {
    return by_unit<Cell>([&](int u) { return Unit::apply(decay.of[0], gain.of[u], value.of[u]); });
  }
  static __device__ __forceinline__ Cell chain(Cell first, Cell second) {
    return by_unit<Cell>([&](int /*u*/) { return Unit::chain(first.of[0], second.of[0]); });
  }
};

/// A complex decay takes any sign, so a cut is marked by one that is far longer than 1.
template <typename Value, bool HasCuts>
class Affine<Complex<Value>, HasCuts> {
  using Cell = Complex<Value>;
  static constexpr Value kMark = 1024;

 public:
  static __device__ __forceinline__ Cell forgetting() { return {kMark, 0}; }
  static __device__ __forceinline__ bool forgets(Cell decay) {
    return HasCuts && decay.of[0] == kMark;
  }

  static __device__ __forceinline__ Cell apply(Cell decay, Cell gain, Cell value) {
    return forgets(decay) ? gain : multiply_add<Math<Value>>(decay, value, gain);
  }
  static __device__ __forceinline__ Cell chain(Cell first, Cell second) {
    return forgets(first) || forgets(second) ? forgetting() : multiply<Math<Value>>(first, second);
  }
};

}  // namespace torchqrnn::kernels::cuda
