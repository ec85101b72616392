// Cheap views of tensors, and their descriptions for the kernels.
#pragma once

#include <ATen/ops/as_strided_native.h>

#include "kernels/cpu/kernels.h"
#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

// These views skip the dispatcher. Autograd records nothing down here, and a small call's time is
// mostly spent on the host.

/// `offset` counts from the tensor's first element.
inline at::Tensor strided_view(const at::Tensor& tensor, at::IntArrayRef sizes,
                               at::IntArrayRef strides, std::int64_t offset = 0) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides,
                                           tensor.storage_offset() + offset);
}

/// It is `Tensor::narrow`, but hands back an undefined tensor as it is.
inline at::Tensor subview(const at::Tensor& tensor, int dim, std::int64_t first,
                          std::int64_t count) {
  if (!tensor.defined() || count == tensor.size(dim)) {
    return tensor;
  }
  at::DimVector sizes(tensor.sizes());
  sizes[dim] = count;
  return strided_view(tensor, sizes, tensor.strides(), first * tensor.stride(dim));
}

inline at::Tensor transpose_view(const at::Tensor& matrix) {
  return strided_view(matrix, {matrix.size(1), matrix.size(0)},
                      {matrix.stride(1), matrix.stride(0)});
}

/// Returns (T, B, F) steps as a (T·B, F) matrix, which is a copy only if no view will do.
inline at::Tensor as_matrix(const at::Tensor& steps) {
  const std::array shape{steps.size(0) * steps.size(1), steps.size(2)};
  return steps.is_contiguous() ? strided_view(steps, shape, {shape[1], 1}) : steps.reshape(shape);
}

/// Returns such a matrix in the first two sizes of `like`.
inline at::Tensor as_steps(const at::Tensor& matrix, const at::Tensor& like) {
  return strided_view(matrix, {like.size(0), like.size(1), matrix.size(1)},
                      {like.size(1) * matrix.stride(0), matrix.stride(0), matrix.stride(1)});
}

inline kernels::Element element_of(const at::Tensor& tensor) {
  using kernels::Element;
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

/// Returns the address of the element `offset` after the first, or null for an undefined tensor. It
/// avoids data_ptr(), which would copy a copy-on-write tensor even if the kernel only reads it.
inline void* address(const at::Tensor& tensor, std::int64_t offset = 0) {
  if (!tensor.defined()) {
    return nullptr;
  }
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) +
         offset * tensor.element_size();
}

inline kernels::cpu::Matrix cpu_matrix(const at::Tensor& matrix) {
  return {address(matrix), matrix.size(0), matrix.size(1), matrix.stride(0), matrix.stride(1)};
}

inline at::Tensor contiguous_if_given(const OptionalTensor& tensor) {
  return is_given(tensor) ? tensor->contiguous() : at::Tensor();
}

/// Describes a tensor of two or three dimensions from `first_unit` on, with its steps in the order
/// of the scan. A ragged batch's steps stay as they are, since the kernels look each one up.
inline kernels::Strided strided(const at::Tensor& tensor, const SequenceLayout& layout,
                                std::int64_t first_unit = 0) {
  if (!tensor.defined() || tensor.numel() == 0) {
    return {};
  }
  // The stride of a dimension of size 1 is arbitrary, and must not rule out wide accesses.
  const auto stride = [&](int dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  const bool flipped = layout.reverse && !layout.is_ragged();
  const std::int64_t step = stride(layout.time_dim());
  const std::int64_t unit = tensor.dim() > 2 && tensor.size(2) > 1 ? tensor.stride(2) : 1;
  const std::int64_t first_step = flipped ? tensor.size(layout.time_dim()) - 1 : 0;
  return {address(tensor, first_step * step + first_unit * unit), flipped ? -step : step,
          stride(layout.batch_dim()), unit};
}

/// A checked layout as kernels take it. It holds the memory that `sequences` points to.
class KernelLayout {
 public:
  KernelLayout(const SequenceLayout& layout, const at::Tensor& tensor)
      : lengths_(contiguous_if_given(layout.lengths)),
        tokens_(contiguous_if_given(layout.tokens)),
        bounds_(contiguous_if_given(layout.bounds)) {
    sequences.steps = tensor.size(layout.time_dim());
    sequences.batch = tensor.size(layout.batch_dim());
    sequences.units = tensor.size(2);
    sequences.lengths = static_cast<const std::int64_t*>(address(lengths_));
    sequences.reverse = layout.reverse ? 1 : 0;
    sequences.resets = strided(layout.resets.value_or(at::Tensor()), layout);
    if (layout.is_ragged()) {
      const auto* places = tokens_.const_data_ptr<std::int32_t>();
      sequences.tokens = {places, places + sequences.steps, bounds_.const_data_ptr<std::int32_t>(),
                          bounds_.numel() - 1};
    }
  }

  kernels::Sequences sequences;

 private:
  at::Tensor lengths_;
  at::Tensor tokens_;
  at::Tensor bounds_;
};

}  // namespace torchqrnn::ops
