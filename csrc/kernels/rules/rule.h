// A rule is how a step changes the cell. Each one is c' = i·z + (1 − f)·c with the output o·c', and
// says how z, f, i and o come from its raw gates. Raw gate 0 is Z and gate 1 is F.
//
//   activate<Math>(raw, scale, sign)   The gates. A `scale` of zero must leave the cell alone,
//                                      which serves zoneout and padding.
//   slopes<Math>(gates, point, of)     Each raw gate's gradient per unit of the cell's, or for the
//                                      output gate, per unit of the output's.
//
// `Math` supplies one, tanh and sigmoid: for a GPU's scalars, a CPU's vectors and, where a
// transform needs ATen's operators, whole tensors. For `slopes` it also has fma and negated_fma.
#pragma once

#include "kernels/arrays.h"

namespace torchqrnn::kernels {

inline constexpr int kMaxGates = 4;
inline constexpr int kForgetGate = 1;
inline constexpr int kNoGate = -1;

/// What a rule has unless it says otherwise. Each also gives its `kName`.
struct RuleDefaults {
  static constexpr int kGates = 2;
  static constexpr int kOutputGate = kNoGate;
  static constexpr int kInputGate = kNoGate;  ///< Zoneout closes this sigmoid along with F's.
  /// A pooling has its gates side by side in one tensor, takes any layout and returns a last state.
  static constexpr bool kPooling = true;
  static constexpr bool kTakesCuts = true;
  static constexpr bool kTakesHalves = true;
  static constexpr bool kHasBackward = true;
};

template <typename Value>
struct Gates {
  Value z, f, i;
  Value o{};
};

/// Where the slopes are taken.
template <typename Value>
struct Point {
  Value cell_before, cell_after, inverse_scale, sign;
};

/// The slope of `share` = scale · σ(x) at x, times `factor`.
template <typename Math, typename Value>
TORCHQRNN_INLINE Value share_slope(Value factor, Value share, Value inverse_scale) {
  return factor * share * Math::negated_fma(share, inverse_scale, Value(1));
}

}  // namespace torchqrnn::kernels
