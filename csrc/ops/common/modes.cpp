#include "ops/common/modes.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#ifdef TORCHQRNN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchqrnn::ops {

bool is_concrete(const at::Tensor& tensor) {
  // A mode that only watches, such as a counter of flops, sees the work that runs without it.
  using c10::impl::TorchDispatchModeKey;
  for (const auto tracer : {TorchDispatchModeKey::FAKE, TorchDispatchModeKey::PROXY,
                            TorchDispatchModeKey::FUNCTIONAL}) {
    if (c10::impl::TorchDispatchModeTLS::get_mode(tracer).has_value()) {
      return false;
    }
  }
  return !tensor.is_meta() && (tensor.key_set() & at::kTensorSubclassLike).empty() &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
}

bool is_unobserved() {
  return (c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty();
}

bool is_plain(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return true;
  }
  constexpr auto kUsual =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  const c10::DispatchKeySet own(tensor.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return tensor.key_set() - kUsual == own && !tensor._fw_grad(/*level=*/0).defined();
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
