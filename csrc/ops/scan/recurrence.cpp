#include "ops/scan/recurrence.h"

#include "ops/common/dispatch.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

at::Tensor recurrence_kernel(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                             bool reverse) {
  return std::get<0>(scan({x, f, first, {}, {}}, {Rule::Additive, reverse}, false));
}

}  // namespace

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      bool reverse) {
  static const auto op = find_operator<decltype(recurrence)>("torchqrnn::_recurrence");
  return op.call(f, x, first, reverse);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define(library, "_recurrence(Tensor f, Tensor x, Tensor first, bool reverse) -> Tensor");
  library.impl("_recurrence", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(recurrence_kernel));
}

}  // namespace torchqrnn::ops
