#pragma once

#include "kernels/rules/f_pooling.h"

namespace torchqrnn::kernels {

/// f-pooling with the output o·c'.
struct FoPooling : RuleDefaults {
  static constexpr const char* kName = "fo";
  static constexpr int kGates = 3;
  static constexpr int kOutputGate = 2;

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE Gates<Value> activate(const Value* raw, const Value& scale,
                                                const Value& sign) {
    Gates<Value> gates = FPooling::activate<Math>(raw, scale, sign);
    gates.o = Math::sigmoid(raw[kOutputGate]);
    return gates;
  }

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE void slopes(const Gates<Value>& gates, const Point<Value>& point,
                                      Value* of) {
    FPooling::slopes<Math>(gates, point, of);
    of[kOutputGate] = point.cell_after * gates.o * (Value(1) - gates.o);
  }
};

}  // namespace torchqrnn::kernels
