// A layout spelled out in ATen's operators, for states and for whatever the kernels cannot serve.
// All tensors here have time first.
#pragma once

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

inline bool has_no_steps(const at::Tensor& sequence) {
  return TORCH_GUARD_OR_FALSE(sequence.sym_size(0).sym_eq(0));
}

/// Each sequence's length, within [0, T], or one T for all.
at::Tensor sequence_lengths(const SequenceLayout& layout, const at::Tensor& sequence);

/// (T, B, 1): whether each step lies within its sequence.
at::Tensor valid_steps(const at::Tensor& sequence, const at::Tensor& lengths);

/// Selects rather than multiplies, since the padding may hold NaN.
at::Tensor zero_padding(const SequenceLayout& layout, const at::Tensor& sequence);

/// A (n, B, ·) state, with the rows of empty sequences taken from `given`.
at::Tensor unless_empty(const SequenceLayout& layout, const at::Tensor& state,
                        const at::Tensor& given);

/// Row [n, b] of the result is row [steps[n, b], b] of the tensor, with the step clamped.
at::Tensor gather_steps(const at::Tensor& tensor, const at::Tensor& steps);

/// The same for the sequences of any layout: row [n, s] is step steps[n, s] of sequence s.
at::Tensor steps_of_sequences(const SequenceLayout& layout, const at::Tensor& sequence,
                              const at::Tensor& steps);

/// A copy of the last step that each sequence processed, or of `otherwise` if T is 0. An empty
/// sequence gets a step of padding.
at::Tensor last_step(const SequenceLayout& layout, const at::Tensor& sequence,
                     const at::Tensor& otherwise);

/// Rows whose steps are in the order of time. A ragged batch becomes one, with its sequences end to
/// end; any other is such rows already.
class Timeline {
 public:
  Timeline(const SequenceLayout& layout, const at::Tensor& sequence);

  at::Tensor ordered(const at::Tensor& stored) const;
  at::Tensor stored(const at::Tensor& ordered) const;

  /// (T, 1): each step's index in its row.
  const at::Tensor& steps() const { return steps_; }

  /// (T, B) or (T, 1): how many steps of its own sequence the scan takes before each step.
  at::Tensor steps_taken() const;

  /// (T, 1), only for a ragged batch: each step's sequence, and whether it is the first in time.
  const at::Tensor& owners() const { return owners_; }
  at::Tensor starts() const { return steps_ == first_steps(); }

  /// (T, B): the resets, if any, that lie within their sequences.
  OptionalTensor resets() const;

 private:
  at::Tensor first_steps() const;

  const SequenceLayout& layout_;
  at::Tensor sequence_;
  at::Tensor steps_;
  at::Tensor places_;
  at::Tensor owners_;
};

}  // namespace torchqrnn::ops
