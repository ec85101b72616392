// Loads, stores and activations on the vectors of the instruction set being compiled.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>
#include <numbers>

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

/// A vector of cells, from `count` units. Those of pairs alternate, unless the second ones lie a
/// `gap` after the first.
template <typename Cell, typename T>
TORCHQRNN_INLINE Cell load_cells(const T* source, std::int64_t stride, int count,
                                 std::int64_t gap = 0) {
  constexpr int kLanes = Vector<T>::size();
  if constexpr (std::is_same_v<Cell, Vector<T>>) {
    return load(source, stride, count);
  } else if (gap > 0) {
    return {load(source, stride, (count + 1) / 2),
            count > 1 ? load(source + gap * stride, stride, count / 2) : Vector<T>(0)};
  } else {
    const auto [first, second] = at::vec::deinterleave2(
        load(source, stride, std::min(count, kLanes)),
        count > kLanes ? load(source + kLanes * stride, stride, count - kLanes) : Vector<T>(0));
    return {first, second};
  }
}

template <typename Cell, typename T>
TORCHQRNN_INLINE void store_cells(T* target, const Cell& cells, int count, std::int64_t gap = 0) {
  constexpr int kLanes = Vector<T>::size();
  if constexpr (std::is_same_v<Cell, Vector<T>>) {
    store(target, cells, count);
  } else if (gap > 0) {
    store(target, cells.of[0], (count + 1) / 2);
    store(target + gap, cells.of[1], count / 2);
  } else {
    const auto [low, high] = at::vec::interleave2(cells.of[0], cells.of[1]);
    store(target, low, std::min(count, kLanes));
    if (count > kLanes) {
      store(target + kLanes, high, count - kLanes);
    }
  }
}

/// Uses nothing from Sleef, which not every torch build exports.
template <typename Scalar>
struct Math {
  using Value = at::vec::Vectorized<Scalar>;

  static TORCHQRNN_INLINE Value one() { return Value(1); }
  static TORCHQRNN_INLINE Value number(Scalar value) { return Value(value); }
  static TORCHQRNN_INLINE Value negated(Value x) { return x.neg(); }
  static TORCHQRNN_INLINE Value reciprocal(Value x) { return one() / x; }
  static TORCHQRNN_INLINE Value sqrt(Value x) { return x.sqrt(); }

  static TORCHQRNN_INLINE Value fma(Value a, Value b, Value c) { return at::vec::fmadd(a, b, c); }

  static TORCHQRNN_INLINE Value negated_fma(Value a, Value b, Value c) {
    return at::vec::fnmadd(a, b, c);
  }

  /// 1 + 2^x to 2e-7, in half the instructions of ATen's `exp_u20`, which also swallows a NaN.
  static TORCHQRNN_INLINE Value one_plus_exp2(Value x) {
    // Adding this rounds to an integer, and leaves that as an exponent in the lowest bits.
    const Value rounder(0x1.8p23F + 127);
    x = at::vec::clamp(x, Value(-127), Value(128));
    const Value rounded = x + rounder;
    const Value rest = x - (rounded - rounder);
    Value series(0.0013264727F);
#pragma GCC unroll 5
    for (const float factor : {0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F}) {
      series = fma(series, rest, Value(factor));
    }
    const auto power = at::vec::cast<std::int32_t>(rounded)
                       << at::vec::Vectorized<std::int32_t>(23);
    return fma(series, at::vec::cast<float>(power), one());
  }

  /// σ(factor·x)
  static TORCHQRNN_INLINE Value sigmoid(Value x, Value factor = Value(1)) {
    if constexpr (std::is_same_v<Scalar, double>) {
      return one() / (one() + (factor * x).map([](double value) { return std::exp(-value); }));
    } else {
      return one() / one_plus_exp2(x * (factor * Value(-std::numbers::log2e_v<float>)));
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

  /// e^{iπx}, for x in [−1, 1].
  static TORCHQRNN_INLINE Complex<Value> half_turns(Value x) {
    constexpr auto kPi = std::numbers::pi_v<Scalar>;
    if constexpr (std::is_same_v<Scalar, double>) {
      return {x.map([](double value) { return std::cos(kPi * value); }),
              x.map([](double value) { return std::sin(kPi * value); })};
    } else {
      // Taylor's series at half the angle.
      const Value half = x * Value(kPi / 2);
      const Value square = half * half;
      Value sine(0);
      Value cosine(0);
      double factorial = 479001600;  // 12!
#pragma GCC unroll 7
      for (int power = 12; power >= 0; power -= 2) {
        sine = negated_fma(square, sine, Value(static_cast<float>(1 / factorial / (power + 1))));
        cosine = negated_fma(square, cosine, Value(static_cast<float>(1 / factorial)));
        factorial /= std::max(power * (power - 1), 1);
      }
      sine *= half;
      return normalized<Math>(negated_fma(sine, sine, cosine * cosine), (sine + sine) * cosine);
    }
  }
};

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
