#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// c' = x + (1 − f)·c. Its derivatives are the same rule again, so it needs no backward kernel.
struct AdditiveRule : RuleDefaults {
  static constexpr const char* kName = "additive";
  static constexpr bool kPooling = false;
  static constexpr bool kTakesHalves = false;
  static constexpr bool kHasBackward = false;

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE Gates<Value> activate(const Value* raw, const Value& /*scale*/,
                                                const Value& /*sign*/) {
    return {.z = raw[0], .f = raw[1], .i = Math::one()};
  }
};

}  // namespace torchqrnn::kernels
