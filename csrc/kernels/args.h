// What the kernels are given. No torch header may enter here: nvcc reads this file.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TORCHQRNN_INLINE __host__ __device__ __forceinline__
#else
#define TORCHQRNN_INLINE inline __attribute__((always_inline))
#endif

namespace torchqrnn::ops {

enum class Element : std::uint8_t { Float32, Float64, Float16, BFloat16 };

template <typename Half, typename BFloat16, typename Function>
void with_element_of(Element element, const Function& function) {
  switch (element) {
    case Element::Float32:
      return function.template operator()<float>();
    case Element::Float64:
      return function.template operator()<double>();
    case Element::Float16:
      return function.template operator()<Half>();
    case Element::BFloat16:
      return function.template operator()<BFloat16>();
  }
}

/// How a step changes the cell. Exported graphs store these numbers, so only append.
enum class Rule : std::uint8_t {
  ForgetMult = 0,  ///< c = f·x + (1 − f)·c
  Additive = 1,    ///< c = x + (1 − f)·c, which is closed under differentiation
  F = 2,
  FO = 3,
  IFO = 4,
};

inline constexpr int kMaxGates = 4;

/// Forward keeps one cell per this many steps, and backward recomputes the others from it.
inline constexpr int kCheckpointSteps = 16;

TORCHQRNN_INLINE constexpr bool is_pooling(Rule rule) {
  return rule >= Rule::F;
}

/// How many of Z, F, O and I the rule reads.
TORCHQRNN_INLINE constexpr int gate_count(Rule rule) {
  return is_pooling(rule) ? static_cast<int>(rule) : 2;
}

/// The additive rule runs in float32 or float64, and is its own backward.
constexpr bool has_kernel(Rule rule, int element_bytes, bool backward) {
  return rule != Rule::Additive || (element_bytes > 2 && !backward);
}

TORCHQRNN_INLINE constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

/// A (steps, batch, units) array with strides in elements. `step` is negative in a reversed
/// scan, so that kernels only ever count upwards.
struct Strided {
  void* data = nullptr;
  std::int64_t step = 0;
  std::int64_t batch = 0;
  std::int64_t unit = 0;

  TORCHQRNN_INLINE std::int64_t offset(std::int64_t t, std::int64_t b, std::int64_t h) const {
    return t * step + b * batch + h * unit;
  }

  template <typename T>
  TORCHQRNN_INLINE T* at(std::int64_t t, std::int64_t b, std::int64_t h) const {
    return static_cast<T*>(data) + offset(t, b, h);
  }
};

/// The steps [begin, end) of one sequence that are not padding, in the order of the scan.
struct Span {
  std::int64_t begin;
  std::int64_t end;

  TORCHQRNN_INLINE bool holds(std::int64_t t) const { return begin <= t && t < end; }
  TORCHQRNN_INLINE bool is_empty() const { return begin == end; }
};

struct Sequences {
  std::int64_t steps = 0;
  std::int64_t batch = 0;
  std::int64_t units = 0;
  const std::int64_t* lengths = nullptr;
  std::int64_t reverse = 0;

  TORCHQRNN_INLINE std::int64_t channels() const { return batch * units; }

  /// Clamps, because lengths cannot be checked while tracing or capturing a graph.
  TORCHQRNN_INLINE Span span(std::int64_t b) const {
    std::int64_t length = lengths != nullptr ? lengths[b] : steps;
    length = length < 0 ? 0 : length;
    length = length > steps ? steps : length;
    return reverse != 0 ? Span{steps - length, steps} : Span{0, length};
  }
};

/// One scan, forward or backward. Cells are contiguous (batch, units), in float32 at least.
struct ScanArgs : Sequences {
  Strided gates[kMaxGates];        ///< Z (or x), F, O, I. Pooling gates share their strides.
  Strided gate_grads[kMaxGates];   ///< Backward only. All share their strides.
  Strided output;                  ///< Written by forward; in backward, its gradient.
  Strided mask;                    ///< Optional bytes; zero stops a unit for a step.
  const void* carry_in = nullptr;  ///< Optional: the first cell, or the last one's gradient.
  void* carry_out = nullptr;       ///< Optional: the last cell, or the first one's gradient.
  void* last_output = nullptr;     ///< Pooling only; in backward, its optional gradient.
  void* checkpoints = nullptr;     ///< Optional in forward.
  double gate_scale = 1;           ///< Multiplies f and i.
  double inverse_gate_scale = 1;   ///< 0 where gate_scale is 0.
  double forget_sign = 1;          ///< f = σ(forget_sign · F)
};

/// The window and its transpose, which swaps what is read with what is written.
struct WindowArgs : Sequences {
  std::int64_t width = 1;
  Strided input;
  Strided history;  ///< Optional (width − 1, batch, units), oldest step first.
  Strided windows;  ///< (steps, batch, width · units)

  /// The row that stands `back` steps before step `t`, or one without data if it is zero.
  template <typename T>
  TORCHQRNN_INLINE Strided source(Span span, std::int64_t t, std::int64_t b,
                                  std::int64_t back) const {
    const bool early = t - back < span.begin;
    Strided row = early ? history : input;
    const std::int64_t step = early ? t - back - span.begin + width - 1 : t - back;
    row.data = span.holds(t) && row.data != nullptr ? row.at<T>(step, b, 0) : nullptr;
    return row;
  }

  /// Backward writes a row for each step of the history and of the input.
  TORCHQRNN_INLINE std::int64_t history_steps() const {
    return history.data != nullptr ? width - 1 : 0;
  }

  /// One of those rows. It gathers from the windows at `first_step` + `back`, where `readers`
  /// holds that step.
  struct Target {
    Strided row;
    std::int64_t first_step;
    Span readers;
  };

  template <typename T>
  TORCHQRNN_INLINE Target target(std::int64_t index, std::int64_t b) const {
    const Span valid = span(b);
    const std::int64_t t = index - history_steps();
    Strided row = t < 0 ? history : input;
    row.data = row.at<T>(t < 0 ? index : t, b, 0);
    return {row, t < 0 ? valid.begin + t : t, t < 0 || valid.holds(t) ? valid : Span{0, 0}};
  }
};

}  // namespace torchqrnn::ops
