// SequenceLayout says which step of a batch follows which. The functions after it pick steps out of
// a batch by ATen's operators.
#pragma once

#include "ops/common/dispatch.h"

namespace torchqrnn::ops {

/// Describes every (T, B, ·) or (B, T, ·) tensor of one call. Its own tensors lie on their device.
///
/// A ragged batch has no padding. Its tensors are (tokens, 1, ·), and two tables say which sequence
/// each token belongs to; kernels/sequences.h explains them.
struct SequenceLayout {
  OptionalTensor lengths{};  ///< (B) int64.
  OptionalTensor resets{};   ///< Bool, with the first two sizes of the tensors.
  OptionalTensor tokens{};   ///< (2, tokens) int32: where each token is stored, and its sequence.
  OptionalTensor bounds{};   ///< (sequences + 1) int32: where each sequence begins.
  bool batch_first = false;
  bool reverse = false;
  /// The length of a ragged batch's longest sequence, which the host knows without reading
  /// `bounds`.
  std::optional<std::int64_t> longest{};

  bool has_padding() const { return is_given(lengths); }
  bool has_resets() const { return is_given(resets); }
  bool is_ragged() const { return is_given(bounds); }
  bool is_whole_and_time_first() const {
    return !batch_first && !has_padding() && !has_resets() && !is_ragged();
  }

  int time_dim() const { return batch_first ? 1 : 0; }
  int batch_dim() const { return batch_first ? 0 : 1; }
  c10::SymInt steps(const at::Tensor& tensor) const { return tensor.sym_size(time_dim()); }
  c10::SymInt rows(const at::Tensor& tensor) const { return tensor.sym_size(batch_dim()); }

  /// Returns the batch size of a state. A ragged batch has one row, but many sequences.
  c10::SymInt sequences(const at::Tensor& tensor) const {
    return is_ragged() ? bounds->sym_size(0) - 1 : rows(tensor);
  }

  /// Returns the same batch, scanned in this direction.
  SequenceLayout directed(bool backwards) const {
    SequenceLayout layout = *this;
    layout.reverse = backwards;
    return layout;
  }

  /// Puts time first. Applied again, it restores the caller's order.
  at::Tensor swap(const at::Tensor& tensor) const {
    return batch_first ? tensor.transpose(0, 1) : tensor;
  }

  /// Checks the layout's shapes, dtypes and devices against a 3-dimensional tensor's.
  void check(const at::Tensor& tensor) const;
};

/// A schema can hold no struct, so each `_sequence_*` operator ends with the fields of a layout.
/// This adapts a `Function` that takes the layout as its first argument.
template <auto Function>
struct WithLayout;

template <typename Result, typename... Rest, Result (*Function)(const SequenceLayout&, Rest...)>
struct WithLayout<Function> {
  static Result kernel(Rest... rest, const OptionalTensor& lengths, const OptionalTensor& resets,
                       const OptionalTensor& tokens, const OptionalTensor& bounds, bool batch_first,
                       bool reverse) {
    return Function({lengths, resets, tokens, bounds, batch_first, reverse}, rest...);
  }

  /// Calls the operator that has this name, and the function's arguments.
  static Result call(const char* name, const SequenceLayout& layout, Rest... rest) {
    static const auto op = find_operator<decltype(kernel)>(name);
    return op.call(rest..., layout.lengths, layout.resets, layout.tokens, layout.bounds,
                   layout.batch_first, layout.reverse);
  }
};

// Each `sequence` below has time first, whatever the layout says.

inline bool has_no_steps(const at::Tensor& sequence) {
  return TORCH_GUARD_OR_FALSE(sequence.sym_size(0).sym_eq(0));
}

/// Returns the step numbers 0 to T − 1, as (T, 1).
at::Tensor step_numbers(const at::Tensor& sequence);

/// Returns each sequence's length, clamped to [0, T], or a single T for all.
at::Tensor sequence_lengths(const SequenceLayout& layout, const at::Tensor& sequence);

/// Returns the (T, B) resets, without those that lie in the padding.
OptionalTensor valid_resets(const SequenceLayout& layout);

/// It selects rather than multiplies, since the padding may hold NaN.
at::Tensor zero_padding(const SequenceLayout& layout, const at::Tensor& sequence);

/// Returns a (n, B, ·) state, but with the rows of empty sequences taken from `given`.
at::Tensor unless_empty(const SequenceLayout& layout, const at::Tensor& state,
                        const at::Tensor& given);

/// Row [n, b] of the result is step steps[n, b] of sequence b. A step out of range gives some other
/// step's values. The default layout is a padded one.
at::Tensor gather_steps(const at::Tensor& sequence, const at::Tensor& steps,
                        const SequenceLayout& layout = {});

/// Returns a copy of the last step that the scan takes in each sequence, or of `otherwise` if T is
/// 0. An empty sequence gets a step of its padding.
at::Tensor last_step(const SequenceLayout& layout, const at::Tensor& sequence,
                     const at::Tensor& otherwise);

}  // namespace torchqrnn::ops
