#include "ops/sequence/layout.h"

namespace torchqrnn::ops {
namespace {

/// A graph that is traced for any T may be run with none, as ONNX Runtime allows.
bool may_have_no_steps(const at::Tensor& sequence) {
  return sequence.sym_size(0).is_symbolic();
}

}  // namespace

void SequenceLayout::check(const at::Tensor& tensor) const {
  if (has_padding()) {
    check_tensor("lengths", *lengths, {rows(tensor)}, at::kLong, tensor);
  }
  if (has_resets()) {
    check_tensor("resets", *resets, {tensor.sym_size(0), tensor.sym_size(1)}, at::kBool, tensor);
  }
  if (is_given(tokens) || is_ragged()) {
    TORCH_CHECK(is_ragged() && !has_padding() && !batch_first && rows(tensor) == 1,
                "a ragged batch must be one row with bounds, time first and without lengths");
    check_tensor("tokens", tokens.value_or(at::Tensor()), {2, steps(tensor)}, at::kInt, tensor);
    check_tensor("bounds", *bounds, {bounds->sym_numel()}, at::kInt, tensor);
    const c10::SymInt count = sequences(tensor);
    TORCH_CHECK(count <= steps(tensor) && (count > 0 || (count == 0 && steps(tensor) == 0)) &&
                    steps(tensor) <= std::numeric_limits<std::int32_t>::max(),
                "bounds must cut ", steps(tensor), " tokens into sequences, got ", count);
  }
}

at::Tensor step_numbers(const at::Tensor& sequence) {
  return at::arange(sequence.sym_size(0), sequence.options().dtype(at::kLong)).unsqueeze(1);
}

at::Tensor sequence_lengths(const SequenceLayout& layout, const at::Tensor& sequence) {
  if (layout.is_ragged()) {
    return layout.bounds->diff().to(at::kLong);
  }
  const c10::SymInt steps = sequence.sym_size(0);
  return layout.has_padding() ? layout.lengths->clamp(0, steps)
                              : at::full({1}, steps, sequence.options().dtype(at::kLong));
}

OptionalTensor valid_resets(const SequenceLayout& layout) {
  if (!layout.has_resets()) {
    return std::nullopt;
  }
  const at::Tensor all = layout.swap(*layout.resets);
  return layout.has_padding() ? all.logical_and(step_numbers(all) < *layout.lengths) : all;
}

at::Tensor zero_padding(const SequenceLayout& layout, const at::Tensor& sequence) {
  return layout.has_padding()
             ? sequence.where((step_numbers(sequence) < *layout.lengths).unsqueeze(2), 0)
             : sequence;
}

at::Tensor unless_empty(const SequenceLayout& layout, const at::Tensor& state,
                        const at::Tensor& given) {
  return layout.has_padding()
             ? state.where((*layout.lengths > 0).unsqueeze(1), given.to(state.scalar_type()))
             : state;
}

at::Tensor gather_steps(const at::Tensor& sequence, const at::Tensor& steps,
                        const SequenceLayout& layout) {
  const c10::SymInt last = sequence.sym_size(0) - 1;
  if (layout.is_ragged()) {
    const at::Tensor tokens = (layout.bounds->slice(0, 0, -1) + steps).clamp(0, last);
    const at::Tensor places = layout.tokens->select(0, 0).index_select(0, tokens.flatten());
    return sequence.squeeze(1).index_select(0, places).unflatten_symint(0, tokens.sym_sizes());
  }
  const at::Tensor index = steps.clamp_max(last).clamp_min(0).unsqueeze(2);
  const at::Tensor table =
      may_have_no_steps(sequence) ? at::constant_pad_nd(sequence, {0, 0, 0, 0, 0, 1}) : sequence;
  return table.gather(0, index.expand_symint({-1, sequence.sym_size(1), sequence.sym_size(2)}));
}

at::Tensor last_step(const SequenceLayout& layout, const at::Tensor& sequence,
                     const at::Tensor& otherwise) {
  if (has_no_steps(sequence)) {
    return otherwise.clone(at::MemoryFormat::Contiguous);
  }
  if (layout.is_ragged() || (layout.has_padding() && !layout.reverse)) {
    const at::Tensor lengths = sequence_lengths(layout, sequence).unsqueeze(0);
    return gather_steps(sequence, layout.reverse ? at::zeros_like(lengths) : lengths - 1, layout)
        .clone();
  }
  at::Tensor steps = sequence;
  if (may_have_no_steps(sequence)) {
    const at::Tensor first = otherwise.to(sequence.scalar_type());
    steps = layout.reverse ? at::cat({sequence, first}) : at::cat({first, sequence});
  }
  return steps.select(0, layout.reverse ? 0 : -1).unsqueeze(0).clone(at::MemoryFormat::Contiguous);
}

}  // namespace torchqrnn::ops
