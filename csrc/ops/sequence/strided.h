// Describes tensors to the kernels.
#pragma once

#include "kernels/args.h"
#include "ops/common/checks.h"

namespace torchqrnn::ops {

inline Element element_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return Element::Float64;
    case at::kHalf:
      return Element::Float16;
    case at::kBFloat16:
      return Element::BFloat16;
    default:
      return Element::Float32;
  }
}

/// Also for inputs: data_ptr() would copy a copy-on-write tensor.
inline void* address(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

inline at::Tensor contiguous_if_given(const OptionalTensor& tensor) {
  return is_given(tensor) ? tensor->contiguous() : at::Tensor();
}

/// The tensor from `first_unit` on, with its steps in the order of the scan.
inline Strided strided(const at::Tensor& tensor, bool batch_first, bool reverse,
                       std::int64_t first_unit = 0) {
  if (!tensor.defined() || tensor.numel() == 0) {
    return {};
  }
  // The stride of a dimension of size 1 is arbitrary, and must not rule out wide accesses.
  const auto stride = [&](int dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  const std::int64_t step = stride(time_dim(batch_first));
  const std::int64_t unit = tensor.size(2) > 1 ? tensor.stride(2) : 1;
  const std::int64_t first_step = reverse ? tensor.size(time_dim(batch_first)) - 1 : 0;
  return {static_cast<char*>(address(tensor)) +
              (first_step * step + first_unit * unit) * tensor.element_size(),
          reverse ? -step : step, stride(batch_dim(batch_first)), unit};
}

/// `lengths` is contiguous or undefined.
inline Sequences sequences(const at::Tensor& tensor, std::int64_t units, const at::Tensor& lengths,
                           bool batch_first, bool reverse) {
  return {tensor.size(time_dim(batch_first)), tensor.size(batch_dim(batch_first)), units,
          static_cast<const std::int64_t*>(address(lengths)), reverse ? 1 : 0};
}

}  // namespace torchqrnn::ops
