// A cell is what a rule carries from step to step: one unit's value, or a pair's.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/arrays.h"

namespace torchqrnn::kernels {

/// Units 2j and 2j + 1. They multiply one by one, or as the parts of a complex number.
template <typename Value, bool IsComplex>
struct Pair {
  Value of[2];

  TORCHQRNN_INLINE Pair operator+(const Pair& other) const {
    return {of[0] + other.of[0], of[1] + other.of[1]};
  }
};

template <typename Value>
using Complex = Pair<Value, true>;

template <typename Cell>
inline constexpr bool kIsComplex = false;
template <typename Value>
inline constexpr bool kIsComplex<Complex<Value>> = true;

/// Unit `u` of a cell.
template <typename Cell>
TORCHQRNN_INLINE auto& part(Cell& cell, [[maybe_unused]] int u) {
  if constexpr (requires { cell.of; }) {
    return cell.of[u];
  } else {
    return cell;
  }
}

/// The cell whose unit `u` is `function(u)`.
template <typename Cell, typename Function>
TORCHQRNN_INLINE Cell by_unit(const Function& function) {
  if constexpr (requires(Cell cell) { cell.of; }) {
    return {function(0), function(1)};
  } else {
    return function(0);
  }
}

/// The factor that leaves a cell as it is.
template <typename Cell>
TORCHQRNN_INLINE Cell unity() {
  using Value = std::remove_reference_t<decltype(part(std::declval<Cell&>(), 0))>;
  return by_unit<Cell>([](int u) { return Value(kIsComplex<Cell> && u == 1 ? 0 : 1); });
}

/// A gradient passes back through a factor as its conjugate.
template <typename Math, typename Cell>
TORCHQRNN_INLINE Cell conjugate(Cell cell) {
  if constexpr (kIsComplex<Cell>) {
    cell.of[1] = Math::negated(cell.of[1]);
  }
  return cell;
}

/// a·b + c
template <typename Math, typename Cell>
TORCHQRNN_INLINE Cell multiply_add(const Cell& a, const Cell& b, const Cell& c) {
  if constexpr (kIsComplex<Cell>) {
    return {Math::fma(a.of[0], b.of[0], Math::negated_fma(a.of[1], b.of[1], c.of[0])),
            Math::fma(a.of[0], b.of[1], Math::fma(a.of[1], b.of[0], c.of[1]))};
  } else {
    return by_unit<Cell>([&](int u) { return Math::fma(part(a, u), part(b, u), part(c, u)); });
  }
}

template <typename Math, typename Value>
TORCHQRNN_INLINE Complex<Value> multiply(const Complex<Value>& a, const Complex<Value>& b) {
  return {Math::negated_fma(a.of[1], b.of[1], a.of[0] * b.of[0]),
          Math::fma(a.of[1], b.of[0], a.of[0] * b.of[1])};
}

}  // namespace torchqrnn::kernels
