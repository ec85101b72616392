#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// c' = x + f·c in complex numbers. Like the additive rule, it is its own derivative.
struct TurningSum : RuleDefaults {
  static constexpr const char* kName = "turning sum";
  static constexpr int kUnits = 2;
  static constexpr bool kTurns = true;
  static constexpr bool kPooling = false;
  static constexpr bool kTakesHalves = false;
  static constexpr bool kHasBackward = false;

  template <typename Math>
  struct Step {
    using Value = typename Math::Value;
    using Cell = Complex<Value>;
    using Slopes = PairSlopes<Math, Cell>;

    Cell factor;
    Cell drive;

    /// Only the steps past a row's end have a `scale`, of zero, and their gates are zero too.
    static TORCHQRNN_INLINE Step activate(const Cell (&raw)[2], const Value& scale,
                                          const Value& /*sign*/,
                                          const Constants<Value>& /*constants*/) {
      return {{raw[1].of[0] + Math::fma(scale, Math::number(-1), Math::number(1)), raw[1].of[1]},
              raw[0]};
    }

    TORCHQRNN_INLINE Cell decay(const Cell& cell) const { return multiply<Math>(factor, cell); }
    TORCHQRNN_INLINE Cell decay_back(const Cell& grad) const {
      return multiply<Math>(conjugate<Math>(factor), grad);
    }
    TORCHQRNN_INLINE Cell advance(const Cell& cell) const {
      return multiply_add<Math>(factor, cell, drive);
    }
    TORCHQRNN_INLINE Cell gate_output(const Cell& cell) const { return cell; }
    TORCHQRNN_INLINE std::array<Cell, 2> as_recurrence() const { return {factor, drive}; }
  };
};

}  // namespace torchqrnn::kernels
