#pragma once

#include <numbers>

#include "kernels/rules/turning_sum.h"

namespace torchqrnn::kernels {

/// The first stage of QuasiLSTM and QuasiGRU. A pair is a complex number, with the gates F and Θ:
///
///     c' = a·e^{iθ}·c + ½·√(1 − a²)·tanh Z      a = σ(F + offset)      θ = π·tanh((d·Θ +
///     offset)/2)
struct TurningPooling : RuleDefaults {
  static constexpr const char* kName = "turning";
  static constexpr int kUnits = 2;
  static constexpr bool kTurns = true;

  /// They spread the pairs' memories and angles. A unit without a partner has no Θ, and no turn.
  template <typename Index, typename AsValue>
  static TORCHQRNN_INLINE auto constants(const Index& pair, std::int64_t units,
                                         const AsValue& real) {
    // 4^−(j mod 4), in operations that integers and tensors both have.
    const auto damping = real((pair % 2 * -3 + 4) * ((pair % 4 > 1) * -15 + 16)) / 64;
    return Constants<decltype(real(pair))>{
        real(pair * 3 % 7 - 2), real((pair * 7 % 17 - 8) * (pair < units / 2)) / 4, damping};
  }

  template <typename Math>
  struct Step : TurningSum::Step<Math> {
    using Value = typename Math::Value;
    using Cell = Complex<Value>;

    Cell z;
    Value forgotten;  ///< 1 − a
    Value turned;     ///< (θ + π) / 2π
    Value gain;
    Value held;  ///< What zoneout keeps of the old cell.
    Value damping;

    static TORCHQRNN_INLINE Step activate(const Cell (&raw)[2], const Value& scale,
                                          const Value& /*sign*/,
                                          const Constants<Value>& constants) {
      const Cell z{Math::tanh(raw[0].of[0]), Math::tanh(raw[0].of[1])};
      const Value f = Math::sigmoid(raw[1].of[0] + constants.keep_offset, Math::number(-1));
      const Value turned =
          Math::sigmoid(Math::fma(raw[1].of[1], constants.damping, constants.turn_offset));
      const Cell turn = Math::half_turns(Math::fma(turned, Math::number(2), Math::number(-1)));
      const Value kept = Math::negated_fma(f, scale, scale);
      const Value held = Math::fma(scale, Math::number(-1), Math::number(1));
      const Value gain =
          Math::sqrt(f * Math::fma(f, Math::number(-0.25), Math::number(0.5))) * scale;
      return {{{Math::fma(kept, turn.of[0], held), kept * turn.of[1]},
               {gain * z.of[0], gain * z.of[1]}},
              z,
              f,
              turned,
              gain,
              held,
              constants.damping};
    }

    TORCHQRNN_INLINE PairSlopes<Math, Cell> slopes(const Point<Cell, Value>& point) const {
      const Value one(1);
      const Cell moved =
          multiply<Math>(Cell{this->factor.of[0] - held, this->factor.of[1]}, point.cell_before);
      const Value a = one - forgotten;
      // The slope of √(1 − a²) is −a²/(1 + a) times itself, which stays finite at a = 1.
      const Value shrinking = a * a * Math::reciprocal(one + a) * gain;
      const Value spin =
          Math::negated_fma(turned, turned, turned) * (damping * Value(2 * std::numbers::pi));
      return {by_unit<Cell>([&](int u) { return gain * Math::negated_fma(z.of[u], z.of[u], one); }),
              by_unit<Cell>([&](int u) {
                return Math::negated_fma(shrinking, z.of[u], forgotten * moved.of[u]);
              }),
              {Math::negated(spin) * moved.of[1], spin * moved.of[0]}};
    }
  };
};

}  // namespace torchqrnn::kernels
