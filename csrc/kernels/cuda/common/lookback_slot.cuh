#pragma once

#include <bit>
#include <cstring>
#include <cuda/atomic>
#include <type_traits>

#include "kernels/rules/cell.h"

namespace torchqrnn::kernels::cuda {

/// A word of global memory through which one block passes a value to a later one. It starts as all
/// ones, which no posted value is. So the value is its own flag, and needs no fence.
template <typename Value>
struct LookbackSlot {
  using Word = std::conditional_t<sizeof(Value) == 8, unsigned long long, unsigned>;
  using Atomic = ::cuda::atomic_ref<Word, ::cuda::thread_scope_device>;
  static constexpr Word kEmpty = ~Word{0};

  Word word;

  __device__ __forceinline__ void post(Value value) {
    Word bits;
    memcpy(&bits, &value, sizeof bits);
    // All ones is a NaN, and stays one without its sign bit.
    Atomic(word).store(bits == kEmpty ? kEmpty >> 1 : bits, ::cuda::memory_order_relaxed);
  }

  /// Whether `read` found nothing.
  static __device__ __forceinline__ bool is_empty(Value value) {
    return std::bit_cast<Word>(value) == kEmpty;
  }

  __device__ __forceinline__ bool read(Value& value) {
    const Word bits = Atomic(word).load(::cuda::memory_order_relaxed);
    memcpy(&value, &bits, sizeof bits);
    return bits != kEmpty;
  }
};

template <typename Value, bool IsComplex>
struct LookbackSlot<Pair<Value, IsComplex>> {
  using Cell = Pair<Value, IsComplex>;

  LookbackSlot<Value> of[2];

  __device__ __forceinline__ void post(Cell cell) {
    of[0].post(cell.of[0]);
    of[1].post(cell.of[1]);
  }
  static __device__ __forceinline__ bool is_empty(Cell cell) {
    return LookbackSlot<Value>::is_empty(cell.of[0]) || LookbackSlot<Value>::is_empty(cell.of[1]);
  }
  __device__ __forceinline__ bool read(Cell& cell) {
    return of[0].read(cell.of[0]) & of[1].read(cell.of[1]);
  }
};

}  // namespace torchqrnn::kernels::cuda
