#include "ops/sequence/batch.h"

namespace torchqrnn::ops {
namespace {

/// A graph would replay the upload from memory that has long been reused.
void check_capturable(std::string_view name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK(!tensor.is_cpu() || !is_capturing(input), name, " must be on the input's device, ",
              input.device(), ", while a CUDA graph is captured, got cpu");
}

/// Checks lengths that cannot be read now, by operators that a graph records. On a GPU that waits
/// for nothing, and a bad length is a device-side assertion, as a bad index is.
at::Tensor checked_when_run(const at::Tensor& lengths, const c10::SymInt& steps,
                            std::string_view name) {
  const at::Tensor misfits =
      lengths.clamp(0, steps).ne(lengths).to(at::kLong).sum(0, /*keepdim=*/true);
  const at::Tensor all_fit = misfits.eq(0);
  // Under vmap, an assertion needs one answer for all the examples.
  at::_assert_async(is_transformed({all_fit}) ? all_fit._is_all_true() : all_fit,
                    c10::str(name, " must lie between 0 and the number of steps"));
  // ONNX and ExecuTorch drop assertions. They still refuse an index past the end of a table.
  return is_being_traced() ? lengths.add(misfits.new_zeros({1}).index_select(0, misfits)) : lengths;
}

}  // namespace

bool are_readable(const at::Tensor& lengths, const at::Tensor& input) {
  return is_concrete(lengths) && !is_capturing(lengths) &&
         !input.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

at::Tensor inspected_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                             std::string_view name) {
  check_sequence("input", input);
  const SequenceLayout layout{.batch_first = batch_first};
  TORCH_CHECK(lengths.dim() == 1 && lengths.sym_size(0) == layout.rows(input), name,
              " must hold one length per sequence, shape [", layout.rows(input), "], got ",
              lengths.sym_sizes());
  TORCH_CHECK(c10::isIntegralType(lengths.scalar_type(), /*includeBool=*/false), name,
              " must hold integers, got ", dtype_name(lengths.scalar_type()));
  check_capturable(name, lengths, input);
  at::Tensor wide = lengths.to(at::kLong);
  if (are_readable(wide, input)) {
    wide = wide.cpu().contiguous();
  }
  // Under torch.func, even that copy hides its values.
  if (!are_readable(wide, input)) {
    return wide.is_meta() ? wide : checked_when_run(wide, layout.steps(input), name);
  }
  const std::int64_t steps = input.size(layout.time_dim());
  for (const std::int64_t length :
       at::IntArrayRef(wide.const_data_ptr<std::int64_t>(), wide.numel())) {
    TORCH_CHECK(length >= 0 && length <= steps, name, " must lie in [0, ", steps, "], got ",
                length);
  }
  return wide;
}

at::Tensor kernel_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first) {
  // The clamp makes a private copy, so the upload need not be waited for.
  return lengths.clamp(0, SequenceLayout{.batch_first = batch_first}.steps(input))
      .to(input.device(), at::kLong, /*non_blocking=*/lengths.is_cpu());
}

at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                           std::string_view name) {
  return kernel_lengths(inspected_lengths(lengths, input, batch_first, name), input, batch_first);
}

at::Tensor checked_resets(const at::Tensor& resets, const at::Tensor& input) {
  TORCH_CHECK(resets.scalar_type() == at::kBool,
              "resets must have dtype bool, true where a new sequence starts, got ",
              dtype_name(resets.scalar_type()));
  TORCH_CHECK(input.dim() > 0, "input must have features, got a scalar");
  check_shape("resets", resets, input.sym_sizes().slice(0, input.dim() - 1));
  if (resets.device() == input.device()) {
    return resets;
  }
  check_capturable("resets", resets, input);
  // With a private copy, the upload need not be waited for.
  return resets.is_cpu() ? resets.clone().to(input.device(), at::kBool, /*non_blocking=*/true)
                         : resets.to(input.device());
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_checked_lengths", TORCH_FN(checked_lengths));
  implement_composite(library, "_checked_resets", TORCH_FN(checked_resets));
}

}  // namespace torchqrnn::ops
