#pragma once

#include "kernels/rules/fo_pooling.h"

namespace torchqrnn::kernels {

/// fo-pooling with a gate of its own for the input: c' = i·z + (1 − f)·c.
struct IfoPooling : RuleDefaults {
  static constexpr const char* kName = "ifo";
  static constexpr int kGates = 4;
  static constexpr int kOutputGate = 2;
  static constexpr int kInputGate = 3;

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE Gates<Value> activate(const Value* raw, const Value& scale,
                                                const Value& sign) {
    Gates<Value> gates = FoPooling::activate<Math>(raw, scale, sign);
    gates.i = Math::sigmoid(raw[kInputGate]) * scale;
    return gates;
  }

  template <typename Math, typename Value>
  static TORCHQRNN_INLINE void slopes(const Gates<Value>& gates, const Point<Value>& point,
                                      Value* of) {
    FoPooling::slopes<Math>(gates, point, of);
    of[1] = share_slope<Math>((Value(0) - point.cell_before) * point.sign, gates.f,
                              point.inverse_scale);
    of[kInputGate] = share_slope<Math>(gates.z, gates.i, point.inverse_scale);
  }
};

}  // namespace torchqrnn::kernels
