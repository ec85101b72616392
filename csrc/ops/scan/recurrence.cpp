#include "ops/scan/recurrence.h"

#include <ATen/TensorOperators.h>

#include "ops/common/dispatch.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

at::Tensor recurrence_kernel(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                             const OptionalTensor& resets, bool reverse, bool turns) {
  return std::get<0>(call_scan(
      {.resets = resets, .reverse = reverse}, {x, f, first},
      {turns ? Rules::of<kernels::TurningSum>() : Rules::of<kernels::AdditiveRule>()}, false));
}

}  // namespace

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse, bool turns) {
  static const auto op = find_operator<decltype(recurrence)>("torchqrnn::_reset_recurrence");
  return op.call(f, x, first, resets, reverse, turns);
}

at::Tensor units_of_pairs(const at::Tensor& tensor, int unit) {
  return tensor.slice(2, unit, std::nullopt, 2);
}

at::Tensor joined_pairs(const at::Tensor& firsts, const at::Tensor& seconds) {
  // Not by a reshape, for which ONNX would misread T = 0.
  const c10::SymInt pairs = firsts.sym_size(2);
  const at::Tensor units = at::arange(pairs * 2, firsts.options().dtype(at::kLong));
  const at::Tensor interleaved = units.view_symint({2, pairs}).t().flatten();
  return at::cat({firsts, seconds}, 2).index_select(2, interleaved);
}

at::Tensor decayed(const at::Tensor& f, const at::Tensor& value, bool turns) {
  if (!turns) {
    return value - f * value;
  }
  const auto [re, im] = std::pair(units_of_pairs(f, 0), units_of_pairs(f, 1));
  const auto [first, second] = std::pair(units_of_pairs(value, 0), units_of_pairs(value, 1));
  return joined_pairs(re * first - im * second, re * second + im * first);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_reset_recurrence", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(recurrence_kernel));
}

}  // namespace torchqrnn::ops
