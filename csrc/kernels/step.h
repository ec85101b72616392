// The arithmetic of one step and of its derivative, shared by the CPU and CUDA scans.
#pragma once

#include "kernels/args.h"

namespace torchqrnn::ops {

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

/// One step's gates after their activations. `Math` supplies Value, fma, tanh and sigmoid.
template <Rule R, typename Math>
struct Step {
  using Value = typename Math::Value;
  static constexpr int kGates = gate_count(R);
  static constexpr bool kHasOutputGate = kGates > 2;

  /// The gradients of Z, F and I per unit of the cell's gradient, and that of O per unit of the
  /// output's.
  struct Slopes {
    Value of[kMaxGates];
  };

  Value z, f, o, i;

  /// A `scale` of zero makes the step leave the cell alone, which serves zoneout and padding.
  static TORCHQRNN_INLINE Step activate(const Value (&raw)[kGates], Value scale, Value sign) {
    Step step{raw[0], raw[1], Value(1), Value(1)};
    if constexpr (is_pooling(R)) {
      step.z = Math::tanh(raw[0]);
      step.f = Math::sigmoid(raw[1], sign) * scale;
    }
    if constexpr (kHasOutputGate) {
      step.o = Math::sigmoid(raw[2], Value(1));
    }
    if constexpr (R == Rule::IFO) {
      step.i = Math::sigmoid(raw[3], Value(1)) * scale;
    }
    return step;
  }

  /// (1 − f)·value without rounding 1 − f, which would lose a small f.
  TORCHQRNN_INLINE Value decay(Value value) const { return Math::negated_fma(f, value, value); }

  /// Exact at f = 0 and f = 1.
  TORCHQRNN_INLINE Value advance(Value cell) const {
    if constexpr (R == Rule::Additive) {
      return z + decay(cell);
    } else {
      return Math::fma(z_weight(), z, decay(cell));
    }
  }

  /// Takes the cell to the output, and the output's gradient to the cell's.
  TORCHQRNN_INLINE Value gate_output(Value value) const {
    if constexpr (kHasOutputGate) {
      return o * value;
    } else {
      return value;
    }
  }

  TORCHQRNN_INLINE Slopes slopes(Value before, Value after, Value inverse_scale, Value sign) const {
    const Value one(1);
    Slopes slopes{{z_weight(), R == Rule::IFO ? Value(0) - before : z - before, one, one}};
    if constexpr (is_pooling(R)) {
      slopes.of[0] = slopes.of[0] * Math::negated_fma(z, z, one);
      slopes.of[1] = slopes.of[1] * sign * f * Math::negated_fma(f, inverse_scale, one);
    }
    if constexpr (kHasOutputGate) {
      slopes.of[2] = after * o * (one - o);
    }
    if constexpr (R == Rule::IFO) {
      slopes.of[3] = z * i * Math::negated_fma(i, inverse_scale, one);
    }
    return slopes;
  }

 private:
  TORCHQRNN_INLINE Value z_weight() const { return R == Rule::IFO ? i : f; }
};

/// Calls `function.template operator()<rule>()`.
template <typename Function>
void with_rule(Rule rule, const Function& function) {
  switch (rule) {
    case Rule::ForgetMult:
      return function.template operator()<Rule::ForgetMult>();
    case Rule::Additive:
      return function.template operator()<Rule::Additive>();
    case Rule::F:
      return function.template operator()<Rule::F>();
    case Rule::FO:
      return function.template operator()<Rule::FO>();
    case Rule::IFO:
      return function.template operator()<Rule::IFO>();
  }
}

}  // namespace torchqrnn::ops
