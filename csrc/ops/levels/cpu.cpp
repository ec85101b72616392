#include "ops/linear/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/linear.h>

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {
namespace {

at::Tensor allocate_on_cpu(at::IntArrayRef sizes, at::ScalarType dtype, at::Device /*device*/) {
  return at::detail::empty_cpu(sizes, dtype);
}

at::Tensor sum_rows_on_cpu(const at::Tensor& matrix) {
  return matrix.sum(0);
}

void copy_on_cpu(c10::ArrayRef<Copy> copies) {
  for (const auto& [source, target, addend] : copies) {
    target.copy_(addend.defined() ? source.add(addend) : source);
  }
}

void multiply_on_cpu(const Product& product, at::Tensor& output, at::ScalarType dtype) {
  if (!output.defined()) {
    output = allocate({product.left.size(0), product.right.size(0)}, product.left, dtype);
  }
  if (output.dtype() == product.left.dtype()) {
    return cpu::multiply(product, output);
  }
  const at::Tensor rounded = at::linear(product.left, product.right, product.bias);
  product.accumulates ? output.add_(rounded) : output.copy_(rounded);
}

}  // namespace

const Backend& cpu_backend() {
  static constexpr Backend kBackend{1, allocate_on_cpu, sum_rows_on_cpu, copy_on_cpu,
                                    multiply_on_cpu};
  return kBackend;
}

}  // namespace torchqrnn::ops::levels
