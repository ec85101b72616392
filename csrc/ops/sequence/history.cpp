#include "ops/sequence/history.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <limits>

#include "ops/common/dispatch.h"
#include "ops/sequence/steps.h"

namespace torchqrnn::ops {
namespace {

/// (n, B, 1): whether a reset lies between each row of a history and the newest one. A row is step
/// `times` of its sequence, which is the scan's step `positions`.
at::Tensor behind_resets(const SequenceLayout& layout, const at::Tensor& times,
                         const at::Tensor& positions) {
  // Going backwards, a piece ends at its reset, so the step after it starts anew.
  const int behind = layout.reverse ? 1 : 0;
  const at::Tensor resets = layout.swap(*layout.resets).unsqueeze(2);
  const at::Tensor starts = steps_of_sequences(layout, resets, times + behind)
                                .logical_and((positions >= behind).unsqueeze(2))
                                .to(at::kLong);
  return starts.cumsum(0) < starts.sum(0, /*keepdim=*/true);
}

}  // namespace

void check_history(const SequenceLayout& layout, const at::Tensor& input,
                   const OptionalTensor& history, std::int64_t width) {
  check_sequence("input", input);
  check_positive("window", width);
  TORCH_CHECK_VALUE(width <= std::numeric_limits<int>::max(), "window is too large, got ", width);
  layout.check(input);
  if (is_given(history)) {
    check_tensor("history", *history, {width - 1, layout.sequences(input), input.sym_size(2)},
                 input.scalar_type(), input);
  }
}

at::Tensor latest_inputs(const SequenceLayout& layout, const at::Tensor& input,
                         const OptionalTensor& history, std::int64_t width) {
  const at::Tensor x = layout.swap(input);
  const std::int64_t kept = width - 1;
  const std::optional<std::int64_t> steps = x.sym_size(0).maybe_as_int();
  // The last input always belongs to the last piece.
  const bool meets_resets = layout.has_resets() && kept > 1;
  const bool by_slicing = !layout.has_padding() && !layout.is_ragged() && !layout.reverse &&
                          !meets_resets && steps.has_value();
  if (by_slicing && *steps >= kept) {
    return *steps == kept ? x : x.slice(0, *steps - kept);
  }
  // The rows that stay in a float32 history are not rounded to a half-precision input's dtype.
  at::Tensor earlier = is_given(history)
                           ? history->to(c10::promoteTypes(history->scalar_type(), x.scalar_type()))
                           : x.new_zeros_symint({kept, layout.sequences(input), x.sym_size(2)});
  if (kept == 0 || has_no_steps(x)) {
    return earlier;
  }
  if (by_slicing) {
    return at::cat({earlier.slice(0, steps), x.to(earlier.scalar_type())});
  }
  // How many steps each row lies before the end of its sequence, and so at which step.
  const at::Tensor age = at::arange(kept, 0, -1, x.options().dtype(at::kLong)).unsqueeze(1);
  const at::Tensor positions = sequence_lengths(layout, x) - age;
  const at::Tensor times = layout.reverse ? age - 1 : positions;
  at::Tensor rows = at::where((positions >= 0).unsqueeze(2),
                              steps_of_sequences(layout, x, times).to(earlier.scalar_type()),
                              gather_steps(earlier, positions + kept));
  return meets_resets ? rows.masked_fill(behind_resets(layout, times, positions), 0) : rows;
}

at::Tensor next_history(const SequenceLayout& layout, const at::Tensor& input,
                        const OptionalTensor& history, std::int64_t width) {
  check_sequence("input", input);
  check_history(layout, input, cast_if_given(history, input.scalar_type()), width);
  return latest_inputs(layout, input, history, width)
      .to(state_type(input, history))
      .clone(at::MemoryFormat::Contiguous);
}

at::Tensor layer_history(const at::Tensor& joined, std::int64_t layer, std::int64_t width,
                         const c10::SymInt& features) {
  // With one step the two forms coincide, and a streamed step feels every view.
  if (width == 2 && joined.sym_size(2) == features) {
    return joined.sym_size(0) == 1 ? joined : joined.slice(0, layer, layer + 1);
  }
  return joined.select(0, layer)
      .narrow_symint(1, 0, features * (width - 1))
      .reshape_symint({joined.sym_size(1), width - 1, features})
      .transpose(0, 1);
}

at::Tensor as_history_row(const at::Tensor& history) {
  return history.sym_size(0) == 1 ? history : history.transpose(0, 1).flatten(1).unsqueeze(0);
}

at::Tensor flatten_history(const at::Tensor& history) {
  check_sequence("history", history);
  return as_history_row(history).clone(at::MemoryFormat::Contiguous);
}

at::Tensor join_histories(at::TensorList histories) {
  TORCH_CHECK(!histories.empty(), "histories must not be empty");
  c10::SymInt longest = 0;
  std::vector<at::Tensor> rows = histories.vec();
  for (const at::Tensor& history : histories) {
    check_sequence("history", history);
    longest = longest.max(history.sym_size(2));
  }
  for (at::Tensor& row : rows) {
    if (row.sym_size(2) != longest) {
      // Inductor's CPU code for a padding of gathered rows does not compile.
      const std::array zeros{row.sym_size(0), row.sym_size(1), longest - row.sym_size(2)};
      row = at::cat({row, row.new_zeros_symint(zeros)}, 2);
    }
  }
  return at::cat(rows);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_sequence_history", TORCH_FN(WithLayout<next_history>::kernel));
  implement_composite(library, "_flatten_history", TORCH_FN(flatten_history));
  implement_composite(library, "_join_histories", TORCH_FN(join_histories));
}

}  // namespace torchqrnn::ops
