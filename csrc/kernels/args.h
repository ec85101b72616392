// What the kernels are given.
#pragma once

#include "kernels/rules/list.h"
#include "kernels/sequences.h"

namespace torchqrnn::kernels {

/// Forward keeps one cell per this many steps, and backward recomputes the others from it.
inline constexpr int kCheckpointSteps = 16;

/// A second stage reads the first one's cells at its own step and at the one before.
inline constexpr std::int64_t kCellTaps = 2;

/// One scan, forward or backward. Cells are contiguous (sequences, units), in float32 at least.
struct ScanArgs : Sequences {
  Strided gates[kMaxGates];       ///< Z (or x), F and so on. A pooling's share their strides.
  Strided gate_grads[kMaxGates];  ///< Backward only. All share their strides.
  Strided output;                 ///< Written by forward; in backward, its gradient.
  Strided mask;                   ///< Optional bytes; zero stops a cell for a step.
  Mixed biases[2];  ///< Optional: the terms of the bias in the gates, for `constants_of`.
  const void* first_cells = nullptr;  ///< Optional. Only a ragged batch reads them here.
  const void* carry_in = nullptr;     ///< Optional: the first cell, or the last one's gradient.
  void* carry_out = nullptr;          ///< Optional: the last cell, or the first one's gradient.
  void* last_output = nullptr;        ///< Pooling only; in backward, its optional gradient.
  void* checkpoints = nullptr;        ///< Optional in forward. (checkpoints, channels).
  double gate_scale = 1;              ///< Multiplies f and i.
  double inverse_gate_scale = 1;      ///< 0 where gate_scale is 0.
  double forget_sign = 1;             ///< f = σ(forget_sign · F)

  /// Of the cell that starts at this unit.
  template <typename R, typename T, typename Value>
  TORCHQRNN_INLINE Constants<Value> constants(std::int64_t unit) const {
    const std::int64_t row = gate_row<R>(1, unit + 1, units);
    const bool has_turn = R::kTurns && unit + 1 < units;
    return constants_of<R, T>(
        static_cast<int>(unit / 2), units,
        has_turn ? biases[0].at<T, Value>(row) + biases[1].at<T, Value>(row) : 0);
  }
};

/// The window and its transpose, which swaps what is read with what is written. Both work on one
/// row of features at a time. Tap `lag` of a window is the input that many steps before it.
struct WindowArgs : Sequences {
  std::int64_t width = 1;
  Strided input;
  Strided history;               ///< Optional (width − 1, sequences, units), oldest step first.
  Strided windows{};             ///< (steps, batch, width · units)
  std::int64_t accumulates = 0;  ///< Backward adds to what the input holds.

  /// One window. Its taps from `taps` on are zero: they lie behind a reset, or it is padding.
  struct Window {
    std::int64_t t;
    std::int64_t b;
    std::int64_t sequence;
    std::int64_t begin;
    std::int64_t taps;
  };

  TORCHQRNN_INLINE Window window(std::int64_t index) const {
    const std::int64_t t = index / batch;
    const std::int64_t b = index - t * batch;
    return window_at(t, b, owner(t, b));
  }

  TORCHQRNN_INLINE Window window_at(std::int64_t t, std::int64_t b, std::int64_t sequence) const {
    const Span valid = span(sequence);
    std::int64_t taps = resets.data == nullptr ? width : 1;
    while (taps < width && !is_reset(valid, t - taps + 1, b)) {
      ++taps;
    }
    return {t, b, sequence, valid.begin, valid.holds(t) ? taps : 0};
  }

  /// The row that a tap reads, or one without data if it is zero.
  template <typename T>
  TORCHQRNN_INLINE Strided source(const Window& window, std::int64_t lag) const {
    const std::int64_t t = window.t - lag;
    const bool early = t < window.begin;
    Strided row = early ? history : input;
    if (lag >= window.taps || row.data == nullptr) {
      row.data = nullptr;
    } else {
      row.data = early ? row.at<T>(t - window.begin + width - 1, window.sequence, 0)
                       : row.at<T>(place(t), window.b, 0);
    }
    return row;
  }

  template <typename T>
  TORCHQRNN_INLINE T* tap(std::int64_t t, std::int64_t b, std::int64_t lag) const {
    return windows.at<T>(place(t), b, lag * units);
  }

  /// Backward writes a row for each step of the history, and then of the input.
  TORCHQRNN_INLINE std::int64_t history_rows() const {
    return history.data != nullptr ? (width - 1) * count() : 0;
  }

  TORCHQRNN_INLINE std::int64_t rows(bool backward) const {
    return steps * batch + (backward ? history_rows() : 0);
  }

  /// One of those rows. It sums tap `step − t` of the window at each step of `readers`.
  struct Target {
    Strided row;
    std::int64_t t;
    std::int64_t b;
    Span readers;
    bool accumulates;
  };

  template <typename T>
  TORCHQRNN_INLINE Target target(std::int64_t index) const {
    const bool early = index < history_rows();
    const std::int64_t columns = early ? count() : batch;
    index -= early ? 0 : history_rows();
    const std::int64_t step = index / columns;
    const std::int64_t b = index - step * columns;
    const Span valid = span(early ? b : owner(step, b));
    const std::int64_t t = early ? valid.begin + step - (width - 1) : step;
    Strided row = early ? history : input;
    row.data = row.at<T>(early ? step : place(t), b, 0);

    Span readers{early ? valid.begin : t, t + width < valid.end ? t + width : valid.end};
    if (!early && !valid.holds(t)) {
      readers.end = readers.begin;
    }
    for (std::int64_t next = t + 1; resets.data != nullptr && next < readers.end; ++next) {
      readers.end = is_reset(valid, next, b) ? next : readers.end;
    }
    return {row, t, b, readers, !early && accumulates != 0};
  }
};

}  // namespace torchqrnn::kernels
