#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include "ops/sequence/history.h"
#include "ops/sequence/steps.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {

at::Tensor decomposed_window(const SequenceLayout& layout, const at::Tensor& input,
                             const OptionalTensor& history, std::int64_t width) {
  check_history(layout, input, history, width);
  const Timeline line(layout, layout.swap(input));
  const at::Tensor x = line.ordered(layout.swap(input));
  const c10::SymInt sequences = layout.sequences(input);
  at::Tensor earlier =
      is_given(history) ? *history : x.new_zeros_symint({width - 1, sequences, x.sym_size(2)});
  if (layout.is_ragged()) {
    earlier = earlier.flatten(0, 1).unsqueeze(1);
  }
  const at::Tensor table = at::cat({earlier, x});
  const at::Tensor taken = line.steps_taken();
  const auto step_before = [&](std::int64_t lag) {
    return line.steps() + (layout.reverse ? lag : -lag);
  };

  const OptionalTensor resets = line.resets();
  at::Tensor behind_reset;
  std::vector<at::Tensor> taps{x};
  for (std::int64_t lag = 1; lag < width; ++lag) {
    const at::Tensor age = taken + (width - 1 - lag);
    at::Tensor tap =
        gather_steps(table, at::where(taken >= lag, step_before(lag) + earlier.sym_size(0),
                                      layout.is_ragged() ? age * sequences + line.owners() : age));
    if (resets) {
      // The later of the two steps between which this tap reaches further than the last.
      const std::int64_t crossed = layout.reverse ? lag : lag - 1;
      const at::Tensor is_reset = gather_steps(resets->unsqueeze(2), step_before(crossed))
                                      .logical_and((taken >= crossed).unsqueeze(2));
      behind_reset = lag == 1 ? is_reset : behind_reset.logical_or(is_reset);
      tap = tap.masked_fill(behind_reset, 0);
    }
    taps.push_back(std::move(tap));
  }
  return layout.swap(line.stored(zero_padding(layout, at::cat(taps, 2)))).contiguous();
}

}  // namespace torchqrnn::ops
