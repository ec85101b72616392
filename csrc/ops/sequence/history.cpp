#include "ops/sequence/history.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include "ops/common/dispatch.h"
#include "ops/sequence/lengths.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {

at::Tensor latest_inputs(const at::Tensor& input, const OptionalTensor& history,
                         const OptionalTensor& lengths, std::int64_t width, bool reverse,
                         bool batch_first) {
  check_sequence("input", input);
  const OptionalTensor cast =
      is_given(history) ? OptionalTensor(history->to(input.scalar_type())) : std::nullopt;
  check_window(input, cast, lengths, width, batch_first);
  const at::Tensor x = transpose_if(batch_first, input);
  const std::int64_t kept = width - 1;
  const std::optional<std::int64_t> steps = x.sym_size(0).maybe_as_int();
  const bool by_slicing = !is_given(lengths) && !reverse && steps.has_value();
  if (by_slicing && *steps >= kept) {
    return x.narrow(0, *steps - kept, kept);
  }
  at::Tensor earlier = cast ? *cast : x.new_zeros_symint({kept, x.sym_size(1), x.sym_size(2)});
  if (kept == 0 || has_no_steps(x)) {
    return earlier;
  }
  if (by_slicing) {
    return at::cat({earlier.slice(0, steps), x});
  }
  // How many steps each row lies before the end of its sequence, and so at which step.
  const at::Tensor age = at::arange(kept, 0, -1, x.options().dtype(at::kLong)).unsqueeze(1);
  const at::Tensor position = sequence_ends(x, lengths) - age;
  return at::where((position >= 0).unsqueeze(2), gather_steps(x, reverse ? age - 1 : position),
                   gather_steps(earlier, position + kept));
}

at::Tensor next_history(const at::Tensor& input, const OptionalTensor& history,
                        const OptionalTensor& lengths, std::int64_t width, bool reverse,
                        bool batch_first) {
  return latest_inputs(input, history, lengths, width, reverse, batch_first)
      .clone(at::MemoryFormat::Contiguous);
}

at::Tensor layer_history(const at::Tensor& joined, std::int64_t layer, std::int64_t width,
                         const c10::SymInt& features) {
  // With one layer and one step the two forms coincide, and a streamed step feels every view.
  if (width == 2 && joined.sym_size(0) == 1 && joined.sym_size(2) == features) {
    return joined;
  }
  return joined.select(0, layer)
      .narrow_symint(1, 0, features * (width - 1))
      .reshape_symint({joined.sym_size(1), width - 1, features})
      .transpose(0, 1);
}

at::Tensor flatten_history(const at::Tensor& history) {
  check_sequence("history", history);
  const at::Tensor flat =
      history.sym_size(0) == 1 ? history : history.transpose(0, 1).flatten(1).unsqueeze(0);
  return flat.clone(at::MemoryFormat::Contiguous);
}

at::Tensor join_histories(at::TensorList histories) {
  TORCH_CHECK(!histories.empty(), "histories must not be empty");
  c10::SymInt longest = 0;
  std::vector<at::Tensor> rows;
  for (const at::Tensor& history : histories) {
    check_sequence("history", history);
    // Under autocast, later layers see half inputs. The state follows the first layer's.
    rows.push_back(history.to(histories[0].scalar_type()));
    longest = longest.max(history.sym_size(2));
  }
  for (at::Tensor& row : rows) {
    if (row.sym_size(2) != longest) {
      row = at::constant_pad_nd_symint(row, {0, longest - row.sym_size(2)});
    }
  }
  return at::cat(rows);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define_composite(library,
                   "_next_history(Tensor input, Tensor? history, Tensor? lengths, int width, "
                   "bool reverse, bool batch_first) -> Tensor",
                   TORCH_FN(next_history));
  define_composite(library, "_flatten_history(Tensor history) -> Tensor",
                   TORCH_FN(flatten_history));
  define_composite(library, "_join_histories(Tensor[] histories) -> Tensor",
                   TORCH_FN(join_histories));
}

}  // namespace torchqrnn::ops
