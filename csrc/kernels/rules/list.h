// Every rule, and how to reach one that is chosen at run time.
#pragma once

#include <array>
#include <type_traits>

#include "kernels/rules/additive.h"
#include "kernels/rules/f_pooling.h"
#include "kernels/rules/fo_pooling.h"
#include "kernels/rules/forget_mult.h"
#include "kernels/rules/gated_pooling.h"
#include "kernels/rules/ifo_pooling.h"
#include "kernels/rules/turning_pooling.h"

namespace torchqrnn::kernels {

/// A rule's traits, as values.
struct Rule {
  int number;  ///< Its position in `Rules`.
  const char* name;
  int gates;
  int cell_units;
  bool turns;
  bool is_pooling;
  bool takes_cuts;
  bool takes_halves;
  bool has_backward;

  /// `Size` may be symbolic. The last cell may lack a unit.
  template <typename Size>
  Size cells(const Size& units) const {
    return cell_units == 1 ? units : (units + 1) / 2;
  }

  template <typename Size>
  Size channels(const Size& units) const {
    return cells(units) * cell_units;
  }

  constexpr bool has_kernel(int element_bytes, bool backward, bool cuts = false) const {
    return (takes_halves || element_bytes > 2) && (has_backward || !backward) &&
           (takes_cuts || !cuts);
  }
};

template <typename... Listed>
struct RuleList {
  template <typename R>
  static constexpr Rule of() {
    constexpr bool kMatches[] = {std::is_same_v<R, Listed>...};
    int number = 0;
    while (!kMatches[number]) {
      ++number;
    }
    return {number,      R::kName,      R::kGates,       R::kUnits,      R::kTurns,
            R::kPooling, R::kTakesCuts, R::kTakesHalves, R::kHasBackward};
  }

  static constexpr std::array<Rule, sizeof...(Listed)> all() { return {of<Listed>()...}; }

  /// Calls `function.template operator()<R>()` with the rule's type.
  template <typename Function>
  static void with(const Rule& rule, const Function& function) {
    int number = 0;
    ((number++ == rule.number ? function.template operator()<Listed>() : void()), ...);
  }
};

/// Exported programs store positions in this list, so only append.
using Rules = RuleList<ForgetMultRule, AdditiveRule, FPooling, FoPooling, IfoPooling, TurningSum,
                       TurningPooling, GatedPooling>;

}  // namespace torchqrnn::kernels
