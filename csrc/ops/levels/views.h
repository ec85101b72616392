// Views that skip the dispatcher, as nothing here is recorded and small stacks are bound by the
// host.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/as_strided_native.h>

namespace torchqrnn::ops::levels {

/// `offset` counts from the tensor's first element.
inline at::Tensor restrided(const at::Tensor& tensor, at::IntArrayRef sizes,
                            at::IntArrayRef strides, std::int64_t offset = 0) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides,
                                           tensor.storage_offset() + offset);
}

inline at::Tensor part(const at::Tensor& tensor, int dim, std::int64_t first, std::int64_t count) {
  if (count == tensor.size(dim)) {
    return tensor;
  }
  at::DimVector sizes(tensor.sizes());
  sizes[dim] = count;
  return restrided(tensor, sizes, tensor.strides(), first * tensor.stride(dim));
}

inline at::Tensor turned(const at::Tensor& matrix) {
  return restrided(matrix, {matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

/// A matrix with a row for each step, and that back in the first two sizes of `like`.
inline at::Tensor matrix_of(const at::Tensor& contiguous) {
  return restrided(contiguous, {contiguous.size(0) * contiguous.size(1), contiguous.size(2)},
                   {contiguous.size(2), 1});
}
inline at::Tensor rows_of(const at::Tensor& steps) {
  return steps.is_contiguous() ? matrix_of(steps) : steps.reshape({-1, steps.size(2)});
}
inline at::Tensor steps_of(const at::Tensor& matrix, const at::Tensor& like) {
  return restrided(matrix, {like.size(0), like.size(1), matrix.size(1)},
                   {like.size(1) * matrix.stride(0), matrix.stride(0), matrix.stride(1)});
}

}  // namespace torchqrnn::ops::levels
