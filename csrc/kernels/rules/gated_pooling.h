#pragma once

#include "kernels/rules/rule.h"

namespace torchqrnn::kernels {

/// The second stage of QuasiLSTM and QuasiGRU. A pair shares the gates F and O:
///
///     h' = σ(F)·h + (1 − σ(F))·σ(O)·tanh Z
struct GatedPooling : RuleDefaults {
  static constexpr const char* kName = "gated";
  static constexpr int kUnits = 2;

  template <typename Math>
  struct Step {
    using Value = typename Math::Value;
    using Cell = Pair<Value, false>;
    using Slopes = PairSlopes<Math, Cell>;

    Cell z;
    Value f;  ///< 1 − σ(F), less what zoneout holds.
    Value o;

    static TORCHQRNN_INLINE Step activate(const Cell (&raw)[2], const Value& scale,
                                          const Value& /*sign*/,
                                          const Constants<Value>& /*constants*/) {
      return {{Math::tanh(raw[0].of[0]), Math::tanh(raw[0].of[1])},
              Math::sigmoid(raw[1].of[0], Math::number(-1)) * scale,
              Math::sigmoid(raw[1].of[1])};
    }

    TORCHQRNN_INLINE Cell decay(const Cell& cell) const {
      return by_unit<Cell>([&](int u) { return Math::negated_fma(f, cell.of[u], cell.of[u]); });
    }
    TORCHQRNN_INLINE Cell decay_back(const Cell& grad) const { return decay(grad); }
    TORCHQRNN_INLINE Cell advance(const Cell& cell) const {
      return multiply_add<Math>(Cell{f * o, f * o}, z, decay(cell));
    }
    TORCHQRNN_INLINE Cell gate_output(const Cell& cell) const { return cell; }
    TORCHQRNN_INLINE std::array<Cell, 2> as_recurrence() const {
      return {Cell{f, f}, Cell{f * o * z.of[0], f * o * z.of[1]}};
    }

    TORCHQRNN_INLINE Slopes slopes(const Point<Cell, Value>& point) const {
      const Value one(1);
      const Value share = f * o;
      const Value of_f = share_slope<Math>(one, f, point.inverse_scale);
      const Value of_o = Math::negated_fma(share, o, share);
      return {
          by_unit<Cell>([&](int u) { return share * Math::negated_fma(z.of[u], z.of[u], one); }),
          by_unit<Cell>(
              [&](int u) { return of_f * Math::negated_fma(o, z.of[u], point.cell_before.of[u]); }),
          {of_o * z.of[0], of_o * z.of[1]}};
    }
  };
};

}  // namespace torchqrnn::kernels
