#include "ops/sequence/steps.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

namespace torchqrnn::ops {
namespace {

/// A graph that is traced for any T may be run with none, as ONNX Runtime allows.
bool may_have_no_steps(const at::Tensor& sequence) {
  return sequence.sym_size(0).is_symbolic();
}

}  // namespace

at::Tensor sequence_lengths(const SequenceLayout& layout, const at::Tensor& sequence) {
  if (layout.is_ragged()) {
    return layout.bounds->diff().to(at::kLong);
  }
  const c10::SymInt steps = sequence.sym_size(0);
  return layout.has_padding() ? layout.lengths->clamp(0, steps)
                              : at::full({1}, steps, sequence.options().dtype(at::kLong));
}

at::Tensor valid_steps(const at::Tensor& sequence, const at::Tensor& lengths) {
  return (at::arange(sequence.sym_size(0), lengths.options()).unsqueeze(1) < lengths).unsqueeze(2);
}

at::Tensor zero_padding(const SequenceLayout& layout, const at::Tensor& sequence) {
  return layout.has_padding() ? sequence.where(valid_steps(sequence, *layout.lengths), 0)
                              : sequence;
}

at::Tensor unless_empty(const SequenceLayout& layout, const at::Tensor& state,
                        const at::Tensor& given) {
  return layout.has_padding()
             ? state.where((*layout.lengths > 0).unsqueeze(1), given.to(state.scalar_type()))
             : state;
}

at::Tensor gather_steps(const at::Tensor& tensor, const at::Tensor& steps) {
  const at::Tensor index = steps.clamp_max(tensor.sym_size(0) - 1).clamp_min(0).unsqueeze(2);
  const at::Tensor table =
      may_have_no_steps(tensor) ? at::constant_pad_nd(tensor, {0, 0, 0, 0, 0, 1}) : tensor;
  return table.gather(0, index.expand_symint({-1, tensor.sym_size(1), tensor.sym_size(2)}));
}

at::Tensor steps_of_sequences(const SequenceLayout& layout, const at::Tensor& sequence,
                              const at::Tensor& steps) {
  if (!layout.is_ragged()) {
    return gather_steps(sequence, steps);
  }
  const at::Tensor tokens =
      (layout.bounds->slice(0, 0, -1) + steps).clamp(0, sequence.sym_size(0) - 1);
  const at::Tensor places = layout.tokens->select(0, 0).index_select(0, tokens.flatten());
  return sequence.squeeze(1).index_select(0, places).unflatten_symint(0, tokens.sym_sizes());
}

at::Tensor last_step(const SequenceLayout& layout, const at::Tensor& sequence,
                     const at::Tensor& otherwise) {
  if (has_no_steps(sequence)) {
    return otherwise.clone(at::MemoryFormat::Contiguous);
  }
  if (layout.is_ragged() || (layout.has_padding() && !layout.reverse)) {
    const at::Tensor lengths = sequence_lengths(layout, sequence).unsqueeze(0);
    return steps_of_sequences(layout, sequence,
                              layout.reverse ? at::zeros_like(lengths) : lengths - 1)
        .clone();
  }
  at::Tensor steps = sequence;
  if (may_have_no_steps(sequence)) {
    const at::Tensor first = otherwise.to(sequence.scalar_type());
    steps = layout.reverse ? at::cat({sequence, first}) : at::cat({first, sequence});
  }
  return steps.select(0, layout.reverse ? 0 : -1).unsqueeze(0).clone(at::MemoryFormat::Contiguous);
}

Timeline::Timeline(const SequenceLayout& layout, const at::Tensor& sequence)
    : layout_(layout),
      sequence_(sequence),
      steps_(at::arange(sequence.sym_size(0), sequence.options().dtype(at::kLong)).unsqueeze(1)) {
  if (layout.is_ragged()) {
    const at::Tensor tokens = layout.tokens->to(at::kLong);
    places_ = tokens[0];
    owners_ = tokens[1].unsqueeze(1);
  }
}

at::Tensor Timeline::ordered(const at::Tensor& stored) const {
  return layout_.is_ragged() ? stored.index_select(0, places_) : stored;
}

at::Tensor Timeline::stored(const at::Tensor& ordered) const {
  return layout_.is_ragged() ? ordered.index_select(0, places_.argsort()) : ordered;
}

at::Tensor Timeline::first_steps() const {
  return layout_.bounds->index_select(0, owners_.squeeze(1)).unsqueeze(1);
}

at::Tensor Timeline::steps_taken() const {
  at::Tensor times = layout_.is_ragged() ? steps_ - first_steps() : steps_;
  if (!layout_.reverse) {
    return times;
  }
  const at::Tensor lengths = sequence_lengths(layout_, sequence_);
  return (layout_.is_ragged() ? lengths.index_select(0, owners_.squeeze(1)).unsqueeze(1)
                              : lengths) -
         1 - times;
}

OptionalTensor Timeline::resets() const {
  if (!layout_.has_resets()) {
    return std::nullopt;
  }
  const at::Tensor all = ordered(layout_.swap(*layout_.resets));
  return layout_.has_padding() ? all.logical_and(steps_ < *layout_.lengths) : all;
}

}  // namespace torchqrnn::ops
