#include "ops/sequence/lengths.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include "ops/common/dispatch.h"

#ifdef TORCHQRNN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchqrnn::ops {
namespace {

bool can_read_values(const at::Tensor& tensor) {
  if (at::isTensorSubclassLike(tensor) || tensor.is_meta()) {
    return false;
  }
#ifdef TORCHQRNN_WITH_CUDA
  if (tensor.is_cuda()) {
    const c10::cuda::CUDAGuard guard(tensor.device());
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None;
  }
#endif
  return true;
}

}  // namespace

at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                           std::string_view name) {
  check_sequence("input", input);
  const c10::SymInt steps = input.sym_size(time_dim(batch_first));
  const c10::SymInt batch = input.sym_size(batch_dim(batch_first));
  TORCH_CHECK(lengths.dim() == 1 && lengths.sym_size(0) == batch, name,
              " must hold one length per sequence, shape [", batch, "], got ", lengths.sym_sizes());
  TORCH_CHECK(c10::isIntegralType(lengths.scalar_type(), /*includeBool=*/false), name,
              " must hold integers, got ", dtype_name(lengths.scalar_type()));
  const at::Tensor wide = lengths.to(at::kLong);
  const std::optional<std::int64_t> limit = steps.maybe_as_int();
  if (limit && can_read_values(wide)) {
    const at::Tensor values = wide.cpu().contiguous();
    for (const std::int64_t length :
         at::IntArrayRef(values.const_data_ptr<std::int64_t>(), values.numel())) {
      TORCH_CHECK(length >= 0 && length <= *limit, name, " must lie in [0, ", *limit, "], got ",
                  length);
    }
  }
  // The clamp makes a private copy, so the upload need not be waited for.
  return wide.clamp(0, steps).to(input.device(), at::kLong, /*non_blocking=*/lengths.is_cpu());
}

at::Tensor sequence_ends(const at::Tensor& sequence, const OptionalTensor& lengths) {
  const c10::SymInt steps = sequence.sym_size(0);
  return is_given(lengths) ? lengths->clamp(0, steps)
                           : at::full({1}, steps, sequence.options().dtype(at::kLong));
}

at::Tensor valid_steps(const at::Tensor& sequence, const at::Tensor& lengths) {
  return (at::arange(sequence.sym_size(0), lengths.options()).unsqueeze(1) < lengths).unsqueeze(2);
}

at::Tensor zero_padding(const at::Tensor& sequence, const OptionalTensor& lengths) {
  return is_given(lengths) ? sequence.where(valid_steps(sequence, *lengths), 0) : sequence;
}

at::Tensor gather_steps(const at::Tensor& sequence, const at::Tensor& steps) {
  const at::Tensor index = steps.clamp(0, sequence.sym_size(0) - 1).unsqueeze(2);
  return sequence.gather(0, index.expand_symint({-1, sequence.sym_size(1), sequence.sym_size(2)}));
}

at::Tensor last_step(const at::Tensor& sequence, const at::Tensor& otherwise,
                     const OptionalTensor& lengths, bool reverse) {
  if (has_no_steps(sequence)) {
    return otherwise.clone(at::MemoryFormat::Contiguous);
  }
  if (is_given(lengths) && !reverse) {
    return gather_steps(sequence, lengths->unsqueeze(0) - 1);
  }
  return sequence.select(0, reverse ? 0 : -1).unsqueeze(0).clone(at::MemoryFormat::Contiguous);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define_composite(
      library,
      "_checked_lengths(Tensor lengths, Tensor input, bool batch_first, str name) -> Tensor",
      TORCH_FN(checked_lengths));
}

}  // namespace torchqrnn::ops
