// Describes tensors to the kernels.
#pragma once

#include "kernels/sequences.h"
#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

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

/// Of the element `offset` after the first, or null for an undefined tensor. Also for inputs:
/// data_ptr() would copy a copy-on-write tensor.
inline void* address(const at::Tensor& tensor, std::int64_t offset = 0) {
  if (!tensor.defined()) {
    return nullptr;
  }
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) +
         offset * tensor.element_size();
}

inline at::Tensor contiguous_if_given(const OptionalTensor& tensor) {
  return is_given(tensor) ? tensor->contiguous() : at::Tensor();
}

/// A tensor of two or three dimensions from `first_unit` on, with its steps in the order of the
/// scan. A ragged batch's stay as they are, since the kernels look each one up.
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
