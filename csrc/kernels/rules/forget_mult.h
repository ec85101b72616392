#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// c' = f·x + (1 − f)·c, on gates that the caller has activated.
struct ForgetMultRule : RuleDefaults {
  static constexpr const char* kName = "forget_mult";
  static constexpr bool kPooling = false;
  static constexpr bool kTakesCuts = false;

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE Gates<Value> activate(const Value* raw, const Value& /*scale*/,
                                                const Value& /*sign*/) {
    return {.z = raw[0], .f = raw[1], .i = raw[1]};
  }

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE void slopes(const Gates<Value>& gates, const Point<Value>& point,
                                      Value* of) {
    of[0] = gates.f;
    of[1] = gates.z - point.cell_before;
  }
};

}  // namespace torchqrnn::kernels
