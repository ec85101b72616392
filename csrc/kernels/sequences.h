// Which step follows which. Kernels count steps in the order of the scan, and ask here for the
// rest.
//
// Lengths and tokens cannot always be checked, as in a CUDA graph, so all that is read is clamped.
#pragma once

#include "kernels/arrays.h"

namespace torchqrnn::kernels {

/// The steps [begin, end) of one sequence that are not padding.
struct Span {
  std::int64_t begin;
  std::int64_t end;

  TORCHQRNN_INLINE bool holds(std::int64_t t) const { return begin <= t && t < end; }
  TORCHQRNN_INLINE bool is_empty() const { return begin >= end; }
};

/// A ragged batch is scanned as one long row, in which its sequences lie end to end. None of them
/// is empty. The arrays stay as they are stored, in packed order for instance.
struct Tokens {
  const std::int32_t* places = nullptr;  ///< Where each step of the row is stored.
  const std::int32_t* owners = nullptr;  ///< The sequence that it belongs to.
  const std::int32_t* bounds = nullptr;  ///< Where each sequence begins, and the last one ends.
  std::int64_t sequences = 0;
};

struct Sequences {
  std::int64_t steps = 0;
  std::int64_t batch = 0;  ///< Rows: 1 if the batch is ragged.
  std::int64_t units = 0;
  std::int64_t spare = 0;  ///< 1 if a row's last pair lacks a unit. That is a channel all the same.
  const std::int64_t* lengths = nullptr;
  std::int64_t reverse = 0;
  Strided resets;  ///< Optional bytes, stored as the steps are: a new piece begins here in time.
  Tokens tokens;   ///< Only for a ragged batch.

  TORCHQRNN_INLINE std::int64_t channels() const { return batch * (units + spare); }
  TORCHQRNN_INLINE bool is_ragged() const { return tokens.bounds != nullptr; }
  TORCHQRNN_INLINE std::int64_t count() const { return is_ragged() ? tokens.sequences : batch; }

  /// Whether the cell can start anew inside a row.
  TORCHQRNN_INLINE bool has_cuts() const { return is_ragged() || resets.data != nullptr; }

  /// A step's index in the token tables.
  TORCHQRNN_INLINE std::int64_t token(std::int64_t t) const {
    return reverse != 0 ? steps - 1 - t : t;
  }

  /// The index of step `t` in the arrays.
  TORCHQRNN_INLINE std::int64_t place(std::int64_t t) const {
    return is_ragged() ? clamped(tokens.places[token(t)], steps - 1) : t;
  }

  /// The sequence that holds step `t` of row `b`, and so the row of its state.
  TORCHQRNN_INLINE std::int64_t owner(std::int64_t t, std::int64_t b) const {
    return is_ragged() ? clamped(tokens.owners[token(t)], tokens.sequences - 1) : b;
  }

  TORCHQRNN_INLINE Span row_span(std::int64_t b) const {
    return in_scan_order({0, lengths != nullptr ? clamped(lengths[b], steps) : steps});
  }

  TORCHQRNN_INLINE Span span(std::int64_t sequence) const {
    return is_ragged() ? in_scan_order({clamped(tokens.bounds[sequence], steps),
                                        clamped(tokens.bounds[sequence + 1], steps)})
                       : row_span(sequence);
  }

  /// Whether a reset clears the state before step `t` of a sequence. Going backwards, a piece ends
  /// at its reset, so the step after it starts anew.
  TORCHQRNN_INLINE bool is_reset(Span sequence, std::int64_t t, std::int64_t b) const {
    return resets.data != nullptr && sequence.holds(t) && sequence.holds(t - reverse) &&
           *resets.at<std::uint8_t>(place(t - reverse), b, 0) != 0;
  }

 private:
  TORCHQRNN_INLINE Span in_scan_order(Span times) const {
    return reverse != 0 ? Span{steps - times.end, steps - times.begin} : times;
  }
};

}  // namespace torchqrnn::kernels
