// Neighbouring elements moved by one memory access, and the arithmetic done on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/common/access.cuh"
#include "kernels/step.h"

namespace torchqrnn::kernels::cuda {

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// N elements of T. Halves stay two to a register until they are used.
template <typename T, int N>
struct Packed {
  using Value = Accumulator<T>;
  static constexpr int kBytes = sizeof(T) * N;
  static constexpr bool kHalves = sizeof(T) == 2;
  static constexpr int kWords = kHalves ? (N + 1) / 2 : N;
  using Word = std::conditional_t<kHalves, std::uint32_t, T>;

  Word words[kWords];

  template <Load How = Load::ReadOnly>
  static __device__ __forceinline__ Packed load(const T* source, bool wanted) {
    const Bits<kBytes> bits = load_or_zero<kBytes, How>(source, wanted);
    Packed packed;
    memcpy(packed.words, &bits, sizeof bits);
    return packed;
  }

  /// One element, in every lane.
  static __device__ __forceinline__ Packed repeat(const T* source, bool wanted) {
    Word word = Packed<T, 1>::load(source, wanted).words[0];
    if constexpr (kHalves) {
      word *= 0x10001U;
    }
    Packed packed;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      packed.words[w] = word;
    }
    return packed;
  }

  static __device__ __forceinline__ Word round_pair(Value low, Value high) {
    Word word;
    if constexpr (std::is_same_v<T, __half>) {
      const __half2 pair = __floats2half2_rn(low, high);
      memcpy(&word, &pair, sizeof word);
    } else {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
      memcpy(&word, &pair, sizeof word);
    }
    return word;
  }

  static __device__ __forceinline__ Packed round(const Value (&values)[N]) {
    Packed packed;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kHalves) {
        packed.words[w] = round_pair(values[2 * w], N > 1 ? values[(2 * w + 1) % N] : 0);
      } else {
        packed.words[w] = values[w];
      }
    }
    return packed;
  }

  __device__ __forceinline__ void store(T* target, bool wanted, bool zero = false) const {
    Bits<kBytes> bits;
    memcpy(&bits, words, sizeof bits);
    store_if<kBytes>(target, zero ? Bits<kBytes>{} : bits, wanted);
  }

  __device__ __forceinline__ void set(int lane, Value value) {
    if constexpr (kHalves) {
      words[lane / 2] =
          __byte_perm(words[lane / 2], round_pair(value, value), lane % 2 == 0 ? 0x3254 : 0x7610);
    } else {
      words[lane] = value;
    }
  }

  __device__ __forceinline__ Value operator[](int lane) const {
    if constexpr (!kHalves) {
      return words[lane];
    } else if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(words[lane / 2] >> (lane % 2 * 16)));
    } else {
      const std::uint32_t word = words[lane / 2];
      return __uint_as_float(lane % 2 == 0 ? word << 16 : word & 0xFFFF0000U);
    }
  }
};

/// One value per cell of a thread, aligned so that it moves in as few accesses as it can.
template <typename Value, int N>
struct alignas(sizeof(Value) * N < 16 ? sizeof(Value) * N : 16) Lanes {
  Value of[N];
};

template <typename T>
struct Math {
  using Value = Accumulator<T>;

  static __device__ __forceinline__ Value one() { return 1; }
  static __device__ __forceinline__ Value number(Value value) { return value; }
  static __device__ __forceinline__ Value negated(Value x) { return -x; }

  static __device__ __forceinline__ Value reciprocal(Value x) {
    if constexpr (std::is_same_v<T, double>) {
      return 1 / x;
    } else {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
  }

  static __device__ __forceinline__ Value sqrt(Value x) {
    if constexpr (std::is_same_v<T, double>) {
      return ::sqrt(x);
    } else {
      asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
  }

  /// e^{iπx}, for x in [−1, 1].
  static __device__ __forceinline__ Complex<Value> half_turns(Value x) {
    if constexpr (std::is_same_v<T, double>) {
      return {cospi(x), sinpi(x)};
    } else {
      const float angle = x * std::numbers::pi_v<float>;
      return normalized<Math>(__cosf(angle), __sinf(angle));
    }
  }

  static __device__ __forceinline__ Value fma(Value a, Value b, Value c) { return ::fma(a, b, c); }

  static __device__ __forceinline__ Value negated_fma(Value a, Value b, Value c) {
    return ::fma(-a, b, c);
  }

  /// σ(factor·x). Not through the hardware's tanh, whose absolute error would swamp a small gate.
  static __device__ __forceinline__ Value sigmoid(Value x, Value factor = 1) {
    if constexpr (std::is_same_v<T, double>) {
      return 1 / (1 + exp(-factor * x));
    } else {
      constexpr float kLog2E = 1.4426950408889634F;
      float power;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * factor * x));
      return reciprocal(1 + power);
    }
  }

  static __device__ __forceinline__ Value tanh(Value x) {
    if constexpr (sizeof(T) == 2) {
      // Either side errs by under 3e-5 of the result, at a third of the work of float32's.
      return fabsf(x) < 0x1p-7F ? x : fma(2, sigmoid(x, 2), -1);
    } else if constexpr (std::is_same_v<T, float>) {
      // Near zero, a series keeps the relative error small. The library's tanh branches, and so
      // would a conditional expression.
      asm("{.reg .pred p; setp.lt.f32 p, %1, %2; selp.f32 %0, %3, %4, p;}"
          : "=f"(x)
          : "f"(fabsf(x)), "f"(kTanhSeriesLimit), "f"(tanh_series<Math>(x)),
            "f"(fma(2, sigmoid(x, 2), -1)));
      return x;
    } else {
      return ::tanh(x);
    }
  }
};

/// A cell of an array with a value for each unit. It need not be aligned, nor have its second unit.
template <typename Cell, typename T>
__device__ __forceinline__ Cell load_cell(const T* first, bool is_whole) {
  return by_unit<Cell>([&](int u) { return u == 0 || is_whole ? Accumulator<T>(first[u]) : 0; });
}

template <typename Cell, typename T>
__device__ __forceinline__ void store_cell(T* first, const Cell& cell, bool is_whole) {
  first[0] = T(part(cell, 0));
  if (sizeof(Cell) > sizeof(Accumulator<T>) && is_whole) {
    first[1] = T(part(cell, 1));
  }
}

/// Calls `function.template operator()<T>()` with the element's CUDA type.
template <typename Function>
void with_element(Element element, const Function& function) {
  with_element_of<__half, __nv_bfloat16>(element, function);
}

}  // namespace torchqrnn::kernels::cuda
