// Loads, stores and activations on the vectors of the instruction set being compiled.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>

#include "kernels/step.h"

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {

template <typename T>
using Vector = at::vec::Vectorized<at::opmath_type<T>>;

template <typename T>
TORCHQRNN_INLINE Vector<T> load_whole(const T* source) {
  if constexpr (sizeof(T) == 2) {
    Vector<T> vector;
    at::vec::load_to_float(source, vector);
    return vector;
  } else {
    return Vector<T>::loadu(source);
  }
}

template <typename T>
C10_NOINLINE Vector<T> gather(const T* source, std::int64_t stride, int count) {
  T gathered[Vector<T>::size()] = {};
  for (int lane = 0; lane < count; ++lane) {
    gathered[lane] = source[lane * stride];
  }
  return load_whole(gathered);
}

template <typename T>
TORCHQRNN_INLINE Vector<T> load(const T* source, std::int64_t stride, int count) {
  if (C10_LIKELY(stride == 1 && count == Vector<T>::size())) {
    return load_whole(source);
  }
  if constexpr (sizeof(T) > 2) {
    if (stride == 1) {
      return Vector<T>::loadu(source, count);
    }
  }
  if (stride == 0) {
    return Vector<T>(static_cast<at::opmath_type<T>>(*source));
  }
  return gather(source, stride, count);
}

template <typename T>
TORCHQRNN_INLINE void store(T* target, Vector<T> vector, int count) {
  if constexpr (sizeof(T) == 2) {
    at::vec::convert_from_float<T>(vector, vector).store(target, count);
  } else {
    vector.store(target, count);
  }
}

/// Uses nothing from Sleef, which not every torch build exports.
template <typename Scalar>
struct Math {
  using Value = at::vec::Vectorized<Scalar>;

  static TORCHQRNN_INLINE Value one() { return Value(1); }

  static TORCHQRNN_INLINE Value fma(Value a, Value b, Value c) { return at::vec::fmadd(a, b, c); }

  static TORCHQRNN_INLINE Value negated_fma(Value a, Value b, Value c) {
    return at::vec::fnmadd(a, b, c);
  }

  /// σ(factor·x)
  static TORCHQRNN_INLINE Value sigmoid(Value x, Value factor = Value(1)) {
    const Value exponent = negated_fma(factor, x, Value(0));
    if constexpr (std::is_same_v<Scalar, double>) {
      return one() / (one() + exponent.map([](double value) { return std::exp(value); }));
    } else {
      // exp_u20 clamps its argument, which would swallow a NaN.
      return (one() / (one() + exponent.exp_u20())) | x.isnan();
    }
  }

  static TORCHQRNN_INLINE Value tanh(Value x) {
    if constexpr (std::is_same_v<Scalar, double>) {
      return x.map([](double value) { return std::tanh(value); });
    } else {
      return Value::blendv(fma(Value(2), sigmoid(x, Value(2)), Value(-1)), tanh_series<Math>(x),
                           x.abs() < Value(kTanhSeriesLimit));
    }
  }
};

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
