#include "ops/common/modes.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#ifdef TORCHQRNN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchqrnn::ops {

bool is_being_traced() {
  using c10::impl::TorchDispatchModeKey;
  for (const auto tracer : {TorchDispatchModeKey::FAKE, TorchDispatchModeKey::PROXY,
                            TorchDispatchModeKey::FUNCTIONAL}) {
    if (c10::impl::TorchDispatchModeTLS::get_mode(tracer).has_value()) {
      return true;
    }
  }
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
}

std::int64_t (*read_size_hint)(const c10::SymInt& size) = nullptr;

std::int64_t example_size(const c10::SymInt& size) {
  constexpr std::int64_t kTypical = 128;
  if (const std::optional<std::int64_t> known = size.maybe_as_int()) {
    return *known;
  }
  return read_size_hint != nullptr && size.has_hint() ? read_size_hint(size) : kTypical;
}

bool is_concrete(const at::Tensor& tensor) {
  return !is_being_traced() && !tensor.is_meta() &&
         (tensor.key_set() & at::kTensorSubclassLike).empty();
}

bool is_unobserved() {
  return (c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty();
}

bool is_capturing([[maybe_unused]] const at::Tensor& tensor) {
#ifdef TORCHQRNN_WITH_CUDA
  if (tensor.is_cuda() && is_concrete(tensor)) {
    const c10::cuda::CUDAGuard guard(tensor.device());
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

}  // namespace torchqrnn::ops
