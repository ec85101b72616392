#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// c' = f·z + (1 − f)·c, which is also the output.
struct FPooling : RuleDefaults {
  static constexpr const char* kName = "f";

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE Gates<Value> activate(const Value* raw, const Value& scale,
                                                const Value& sign) {
    const Value z = Math::tanh(raw[0]);
    const Value f = Math::sigmoid(raw[1], sign) * scale;
    return {.z = z, .f = f, .i = f};
  }

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE void slopes(const Gates<Value>& gates, const Point<Value>& point,
                                      Value* of) {
    of[0] = gates.i * Math::negated_fma(gates.z, gates.z, Value(1));
    of[1] =
        share_slope<Math>((gates.z - point.cell_before) * point.sign, gates.f, point.inverse_scale);
  }
};

}  // namespace torchqrnn::kernels
