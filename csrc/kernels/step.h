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

/// The same turn with a length of 1, to the rounding of its parts. One that is a little longer
/// would let a cell that forgets nothing grow without bound.
template <typename Math, typename Value>
TORCHQRNN_INLINE Complex<Value> normalized(Value cosine, Value sine) {
  const Value lack =
      Math::negated_fma(cosine, cosine, Math::negated_fma(sine, sine, Value(1))) * Value(0.5F);
  return {Math::fma(cosine, lack, cosine), Math::fma(sine, lack, sine)};
}

/// One step of a rule of single units.
template <typename R, typename Math>
struct UnitStep {
  using Value = typename Math::Value;
  using Cell = Value;

  struct Slopes {
    Value of[R::kGates];

    /// `total` is the cell's gradient, or for the output gate, the output's.
    TORCHQRNN_INLINE Value grad(int gate, Value total) const { return of[gate] * total; }
  };

  Gates<Value> gates;

  static TORCHQRNN_INLINE UnitStep activate(const Value (&raw)[R::kGates], const Value& scale,
                                            const Value& sign,
                                            const Constants<Value>& /*constants*/) {
    return {R::template activate<Math>(&raw[0], scale, sign)};
  }

  /// (1 − f)·value without rounding 1 − f, which would lose a small f.
  TORCHQRNN_INLINE Value decay(Value value) const {
    return Math::negated_fma(gates.f, value, value);
  }

  /// The same for a gradient.
  TORCHQRNN_INLINE Value decay_back(Value grad) const { return decay(grad); }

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

  /// The f and the x of the recurrence operator.
  TORCHQRNN_INLINE std::array<Value, 2> as_recurrence() const {
    return {gates.f, gates.i * gates.z};
  }

  TORCHQRNN_INLINE Slopes slopes(const Point<Value>& point) const {
    Slopes slopes;
    R::template slopes<Math>(gates, point, &slopes.of[0]);
    return slopes;
  }
};

template <typename R, typename Math>
struct StepOf : std::type_identity<UnitStep<R, Math>> {};
template <typename R, typename Math>
  requires(R::kUnits == 2)
struct StepOf<R, Math> : std::type_identity<typename R::template Step<Math>> {};

template <typename R, typename Math>
using Step = typename StepOf<R, Math>::type;

}  // namespace torchqrnn::kernels
