#include "ops/scan/recurrence.h"

#include "ops/common/dispatch.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

at::Tensor recurrence_kernel(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                             const OptionalTensor& resets, bool reverse) {
  return std::get<0>(call_scan({.resets = resets, .reverse = reverse}, {x, f, first},
                               {Rules::of<kernels::AdditiveRule>()}, false));
}

}  // namespace

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse) {
  static const auto op = find_operator<decltype(recurrence)>("torchqrnn::_reset_recurrence");
  return op.call(f, x, first, resets, reverse);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_reset_recurrence", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(recurrence_kernel));
}

}  // namespace torchqrnn::ops
