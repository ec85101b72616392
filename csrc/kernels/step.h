// The arithmetic of one step and of its derivative, shared by the CPU and CUDA scans.
#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// Below this, `tanh_series` is exact in float32. Above, 2σ(2x) − 1 cancels little.
inline constexpr float kTanhSeriesLimit = 0.25F;

template <typename Math, typename Value>
TORCHQRNN_INLINE Value tanh_series(Value x) {
  const Value square = x * x;
  Value sum = Math::fma(square, Value(62.0F / 2835), Value(-17.0F / 315));
  sum = Math::fma(square, sum, Value(2.0F / 15));
  sum = Math::fma(square, sum, Value(-1.0F / 3));
  return Math::fma(square * x, sum, x);
}

/// One step of rule `R`.
template <typename R, typename Math>
struct Step {
  using Value = typename Math::Value;

  struct Slopes {
    Value of[R::kGates];
  };

  Gates<Value> gates;

  static TORCHQRNN_INLINE Step activate(const Value (&raw)[R::kGates], Value scale, Value sign) {
    return {R::template activate<Math>(&raw[0], scale, sign)};
  }

  /// (1 − f)·value without rounding 1 − f, which would lose a small f.
  TORCHQRNN_INLINE Value decay(Value value) const {
    return Math::negated_fma(gates.f, value, value);
  }

  /// Exact at f = 0 and f = 1.
  TORCHQRNN_INLINE Value advance(Value cell) const {
    return Math::fma(gates.i, gates.z, decay(cell));
  }

  /// Takes the cell to the output, and the output's gradient to the cell's.
  TORCHQRNN_INLINE Value gate_output(Value value) const {
    if constexpr (R::kOutputGate != kNoGate) {
      return gates.o * value;
    } else {
      return value;
    }
  }

  TORCHQRNN_INLINE Slopes slopes(const Point<Value>& point) const {
    Slopes slopes;
    R::template slopes<Math>(gates, point, &slopes.of[0]);
    return slopes;
  }
};

}  // namespace torchqrnn::kernels
