#include "ops/sequence/window.h"

namespace torchqrnn::ops {
namespace {

/// Returns (n, B, 1) flags: whether a reset lies between each row of a history and the newest one.
/// A row is step `times` of its sequence, which is the scan's step `positions`.
at::Tensor behind_resets(const SequenceLayout& layout, const at::Tensor& times,
                         const at::Tensor& positions) {
  // Going backwards, a piece ends at its reset, so the step after it starts anew.
  const int behind = layout.reverse ? 1 : 0;
  const at::Tensor resets = layout.swap(*layout.resets).unsqueeze(2);
  const at::Tensor starts = gather_steps(resets, times + behind, layout)
                                .logical_and((positions >= behind).unsqueeze(2))
                                .to(at::kLong);
  return starts.cumsum(0) < starts.sum(0, /*keepdim=*/true);
}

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

at::Tensor public_window(const at::Tensor& input, const OptionalTensor& history,
                         const OptionalTensor& lengths, std::int64_t width, bool reverse,
                         bool batch_first) {
  if (is_given(lengths)) {
    inspected_lengths(*lengths, input, batch_first, "lengths");
  }
  return window({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, input,
                history, width);
}

}  // namespace

at::Tensor window(const SequenceLayout& layout, const at::Tensor& input,
                  const OptionalTensor& history, std::int64_t width) {
  check_history(layout, input, history, width);
  TORCH_CHECK(!layout.is_ragged(), "the window takes no ragged batch");
  const at::Tensor x = layout.swap(input);
  const at::Tensor table = at::cat(
      {is_given(history) ? *history : zeros(x, {width - 1, x.sym_size(1), x.sym_size(2)}), x});
  // Going forwards, each tap is a slice of the table. Only reversal and resets need step numbers.
  const OptionalTensor resets = valid_resets(layout);
  const at::Tensor times = layout.reverse || resets ? step_numbers(x) : at::Tensor();
  const at::Tensor steps_taken = layout.reverse ? sequence_lengths(layout, x) - 1 - times : times;
  at::Tensor behind_reset;
  std::vector<at::Tensor> taps{x};
  for (std::int64_t lag = 1; lag < width; ++lag) {
    const std::int64_t oldest = width - 1 - lag;
    at::Tensor tap =
        layout.reverse
            ? gather_steps(table, at::where(steps_taken >= lag, times + (width - 1 + lag),
                                            steps_taken + oldest))
            : table.slice(0, oldest, -lag);
    if (resets) {
      // This tap reaches one step further than the last. A reset is stored with the later of the
      // two steps that it lies between.
      const std::int64_t distance = layout.reverse ? lag : lag - 1;
      const at::Tensor is_reset =
          gather_steps(resets->unsqueeze(2), times + (layout.reverse ? distance : -distance))
              .logical_and((steps_taken >= distance).unsqueeze(2));
      behind_reset = lag == 1 ? is_reset : behind_reset.logical_or(is_reset);
      tap = tap.masked_fill(behind_reset, 0);
    }
    taps.push_back(std::move(tap));
  }
  return layout.swap(zero_padding(layout, at::cat(taps, 2))).contiguous();
}

at::Tensor linear_input(const SequenceLayout& layout, const at::Tensor& input,
                        const OptionalTensor& history, std::int64_t width) {
  // Padding may hold NaN, which must not reach the weight's gradient.
  if (width == 1 && !layout.has_padding()) {
    return input;
  }
  return window(layout, input, cast_if_given(history, input.scalar_type()), width);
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
                           : zeros(x, {kept, layout.sequences(input), x.sym_size(2)});
  if (kept == 0 || has_no_steps(x)) {
    return earlier;
  }
  if (by_slicing) {
    return at::cat({earlier.slice(0, steps), x.to(earlier.scalar_type())});
  }
  // A row's age is how many steps it lies before the end of its sequence.
  const at::Tensor age = at::arange(kept, 0, -1, x.options().dtype(at::kLong)).unsqueeze(1);
  const at::Tensor positions = sequence_lengths(layout, x) - age;
  const at::Tensor times = layout.reverse ? age - 1 : positions;
  at::Tensor rows = at::where((positions >= 0).unsqueeze(2),
                              gather_steps(x, times, layout).to(earlier.scalar_type()),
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
  // With one step of history the two forms coincide. Each view would slow a streamed step.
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
      const std::array missing{row.sym_size(0), row.sym_size(1), longest - row.sym_size(2)};
      row = at::cat({row, zeros(row, missing)}, 2);
    }
  }
  return at::cat(rows);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "window", TORCH_FN(public_window));
  implement_composite(library, "_sequence_window", TORCH_FN(WithLayout<window>::kernel));
  implement_composite(library, "_sequence_history", TORCH_FN(WithLayout<next_history>::kernel));
  implement_composite(library, "_flatten_history", TORCH_FN(flatten_history));
  implement_composite(library, "_join_histories", TORCH_FN(join_histories));
}

}  // namespace torchqrnn::ops
