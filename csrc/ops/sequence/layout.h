// SequenceLayout: which step of a batch follows which.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// Swaps time and batch, in either direction.
inline at::Tensor transpose_if(bool batch_first, const at::Tensor& tensor) {
  return batch_first ? tensor.transpose(0, 1) : tensor;
}

/// Describes every (T, B, ·) or (B, T, ·) tensor of one call, and lies on their device. A ragged
/// batch is (tokens, 1, ·), with no padding; kernels/sequences.h explains its tables.
///
/// `Arrangement` makes one from a caller's arguments. Only this folder looks at its tensors.
struct SequenceLayout {
  OptionalTensor lengths{};  ///< (B) int64.
  OptionalTensor resets{};   ///< Bool, with the first two sizes of the tensors.
  OptionalTensor tokens{};   ///< (2, tokens) int32: the places, and the owners.
  OptionalTensor bounds{};   ///< (sequences + 1) int32.
  bool batch_first = false;
  bool reverse = false;
  /// The steps of a ragged batch's longest sequence: a hint, for choosing a path.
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

  /// The batch size of a state.
  c10::SymInt sequences(const at::Tensor& tensor) const {
    return is_ragged() ? bounds->sym_size(0) - 1 : rows(tensor);
  }

  /// The same batch, scanned in this direction.
  SequenceLayout directed(bool backwards) const {
    SequenceLayout layout = *this;
    layout.reverse = backwards;
    return layout;
  }

  /// Puts time first, or puts it back.
  at::Tensor swap(const at::Tensor& tensor) const { return transpose_if(batch_first, tensor); }

  /// The shapes, dtypes and devices against a 3-dimensional tensor's.
  void check(const at::Tensor& tensor) const;

  /// The tensors, for an autograd node to save after its own, and the layout back from them.
  void append_to(std::vector<at::Tensor>& saved) const;
  static SequenceLayout from_end_of(at::TensorList saved, bool batch_first, bool reverse);
};

/// An operator's schema ends with the fields of the layout, which `Function` takes as one argument,
/// its first.
template <auto Function>
struct WithLayout;

template <typename Result, typename... Rest, Result (*Function)(const SequenceLayout&, Rest...)>
struct WithLayout<Function> {
  static Result kernel(Rest... rest, const OptionalTensor& lengths, const OptionalTensor& resets,
                       const OptionalTensor& tokens, const OptionalTensor& bounds, bool batch_first,
                       bool reverse) {
    return Function({lengths, resets, tokens, bounds, batch_first, reverse}, rest...);
  }

  using Signature = decltype(kernel);

  static Result call(const c10::TypedOperatorHandle<Signature>& op, const SequenceLayout& layout,
                     Rest... rest) {
    return op.call(rest..., layout.lengths, layout.resets, layout.tokens, layout.bounds,
                   layout.batch_first, layout.reverse);
  }
};

}  // namespace torchqrnn::ops
