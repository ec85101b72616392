#include <ATen/TensorOperators.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <torch/csrc/autograd/custom_function.h>

#include <limits>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/layers/decoder.h"
#include "ops/sequence/steps.h"

namespace torchqrnn::ops {
namespace {

/// The parts of an attention, all with the batch first. The layout is the memory's.
struct Attention {
  at::Tensor queries;
  at::Tensor values;
  at::Tensor weights;

  Attention(const SequenceLayout& layout, const at::Tensor& query, const at::Tensor& memory)
      : queries(transpose_if(!layout.batch_first, query)) {
    const at::Tensor steps = layout.swap(memory);
    values = zero_padding(layout, steps).transpose(0, 1);
    at::Tensor scores = queries.bmm(values.transpose(1, 2));
    if (layout.has_padding()) {
      // An empty memory stays unmasked: its softmax must not be NaN, and its values are zero.
      const at::Tensor lengths = sequence_lengths(layout, steps).clamp_min(1);
      scores = scores.where(valid_steps(steps, lengths).permute({1, 2, 0}),
                            -std::numeric_limits<double>::infinity());
    }
    weights = scores.softmax(2);
  }
};

at::Tensor weighted_sum(const SequenceLayout& layout, const at::Tensor& query,
                        const at::Tensor& memory) {
  const Attention attention(layout, query, memory);
  return transpose_if(!layout.batch_first, attention.weights.bmm(attention.values));
}

/// Keeps the caller's memory for backward. Autograd would keep the masked or cast copy, and so one
/// more copy for each step that is decoded.
struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;
  static constexpr bool is_traceable = true;

  static at::Tensor forward(Context* context, const at::Tensor& query, const at::Tensor& memory,
                            const SequenceLayout& layout) {
    Tensors saved{query, memory};
    layout.append_to(saved);
    context->save_for_backward(std::move(saved));
    context->saved_data["batch_first"] = layout.batch_first;
    // A view made in here could not be changed in place.
    return weighted_sum(layout, query, memory).clone();
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const SequenceLayout layout =
        SequenceLayout::from_end_of(saved, context->saved_data["batch_first"].toBool(), false);
    const at::ScalarType dtype = grads[0].scalar_type();
    const Attention attention(layout, saved[0].to(dtype), saved[1].to(dtype));
    const at::Tensor weights = attention.weights.to(dtype);
    const at::Tensor grad = transpose_if(!layout.batch_first, grads[0]);
    const at::Tensor score_grads =
        at::_softmax_backward_data(grad.bmm(attention.values.transpose(1, 2)), weights, 2, dtype);
    const at::Tensor value_grads =
        weights.transpose(1, 2).bmm(grad).baddbmm(score_grads.transpose(1, 2), attention.queries);
    return {transpose_if(!layout.batch_first, score_grads.bmm(attention.values)),
            layout.swap(zero_padding(layout, value_grads.transpose(0, 1))), at::Tensor()};
  }
};

}  // namespace

at::Tensor attend(const at::Tensor& query, const at::Tensor& memory, const OptionalTensor& lengths,
                  bool batch_first) {
  check_sequence("query", query);
  check_sequence("memory", memory, query.sym_size(2));
  const SequenceLayout layout{.lengths = lengths, .batch_first = batch_first};
  layout.check(memory);
  const bool copies = layout.has_padding() || is_autocast(memory);
  if (copies && needs_grad({query, memory}) && is_concrete(query) && is_concrete(memory) &&
      !is_transformed({query, memory}) && (!is_given(lengths) || is_concrete(*lengths))) {
    return AttentionFunction::apply(query, memory, layout);
  }
  return weighted_sum(layout, query, memory);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_attend", TORCH_FN(attend));
}

}  // namespace torchqrnn::ops
