// A rule is the arithmetic of one step: how the gates change the cell. Each is stated once, in this
// folder, and every kernel on every device is a template over it.
//
// Take f-pooling with a cell of 0.5 and the raw gates Z = 1 and F = 0. The rule activates them to
// z = tanh 1 = 0.76 and f = σ(0) = 0.5, and the next cell is f·z + (1 − f)·0.5 = 0.63. That is an
// affine map of the cell, c ↦ 0.5·c + 0.38. Every rule must be one, since the scans compose them.
//
// Raw gate 0 is Z and gate 1 is F. A `scale` of zero must leave the cell alone, which serves both
// zoneout and padding.
//
// A rule of single units is c' = i·z + (1 − f)·c with the output o·c'. It has
//
//   activate<Math>(raw, scale, sign)   z, f, i and o.
//   slopes<Math>(gates, point, of)     Each raw gate's gradient per unit of the cell's, or for the
//                                      output gate, per unit of the output's.
//
// A rule of pairs has a `Step<Math>` of its own, with the members of the one in step.h. Its raw
// gate 1 holds the two gates that a pair shares.
//
// `Math` supplies the functions: for a GPU's scalars, a CPU's vectors and, where a transform needs
// ATen's operators, whole tensors.
#pragma once

#include <array>

#include "kernels/rules/cell.h"

namespace torchqrnn::kernels {

inline constexpr int kMaxGates = 4;
inline constexpr int kForgetGate = 1;
inline constexpr int kNoGate = -1;

/// What a rule has unless it says otherwise. Each also gives its `kName`.
struct RuleDefaults {
  static constexpr int kGates = 2;
  static constexpr int kUnits = 1;       ///< Of a cell.
  static constexpr bool kTurns = false;  ///< Whether a cell is a complex number.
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

/// A pooling of pairs stores each of its two shared gates as a block of rows, after Z's.
template <typename R>
TORCHQRNN_INLINE constexpr bool is_shared(int gate) {
  return R::kPooling && R::kUnits == 2 && gate == 1;
}

/// Where a unit's part of a raw gate lies among the rule's rows. If the unit is missing, so is
/// that.
template <typename R, typename Index>
TORCHQRNN_INLINE Index gate_row(int gate, Index unit, Index units) {
  return gate * units + (is_shared<R>(gate) ? unit % 2 * ((units + 1) / 2) + unit / 2 : unit);
}

/// What differs between the cells of a turning pooling.
template <typename Value>
struct Constants {
  Value keep_offset{}, turn_offset{}, damping{};
};

template <typename T, typename Value>
TORCHQRNN_INLINE Value rounded(Value value) {
  return static_cast<Value>(T(value));
}

/// Θ holds its bias rounded to T, which would turn a pair by the same wrong angle at every step.
/// This makes up for that, and for the damping, which is meant for the weights' part alone.
template <typename R, typename T, typename Value>
TORCHQRNN_INLINE Constants<Value> constants_of(int cell, std::int64_t units, Value turn_bias) {
  if constexpr (R::kTurns && R::kPooling) {
    Constants<Value> constants =
        R::constants(cell, units, [](int whole) { return static_cast<Value>(whole); });
    constants.turn_offset += sizeof(T) == 2 ? turn_bias - constants.damping * rounded<T>(turn_bias)
                                            : (1 - constants.damping) * turn_bias;
    return constants;
  } else {
    return {};
  }
}

/// A bias's gradient, from the sum of its gate's.
template <typename R, typename Value>
TORCHQRNN_INLINE Value bias_grad(int gate, int unit, Value sum) {
  return R::kTurns && gate == 1 && unit % 2 == 1
             ? sum / constants_of<R, Value>(unit / 2, 0, Value(0)).damping
             : sum;
}

/// Where the slopes are taken.
template <typename Cell, typename Value = Cell>
struct Point {
  Cell cell_before, cell_after;
  Value inverse_scale, sign;
};

/// How each of a pair's units changes with its Z, and with the two shared gates.
template <typename Math, typename Cell>
struct PairSlopes {
  Cell z, first, second;

  TORCHQRNN_INLINE Cell grad(int gate, const Cell& total) const {
    const auto dot = [&](const Cell& slope) {
      return Math::fma(slope.of[0], total.of[0], slope.of[1] * total.of[1]);
    };
    return gate == 0 ? Cell{z.of[0] * total.of[0], z.of[1] * total.of[1]}
                     : Cell{dot(first), dot(second)};
  }
};

/// The slope of `share` = scale · σ(x) at x, times `factor`.
template <typename Math, typename Value>
TORCHQRNN_INLINE Value share_slope(Value factor, Value share, Value inverse_scale) {
  return factor * share * Math::negated_fma(share, inverse_scale, Value(1));
}

}  // namespace torchqrnn::kernels
