#include "ops/sequence/tokens.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "ops/common/modes.h"

#ifdef TORCHQRNN_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchqrnn::ops {
namespace {

/// CUDA sends this much along with the command, which costs less than tracking pinned memory.
constexpr std::size_t kInlineBytes = 64 << 10;

}  // namespace

at::Tensor staging_vector(std::int64_t size, at::ScalarType dtype, const at::Tensor& like) {
  // A graph would replay the upload from memory that has long been reused.
  TORCH_CHECK(!is_capturing(like),
              "a PackedSequence cannot be captured in a CUDA graph: pass lengths on the GPU");
  const bool pinned = like.is_cuda() && size * c10::elementSize(dtype) > kInlineBytes;
  // Not through the dispatcher, where torch.func would wrap it and hide its memory.
  return at::detail::empty_cpu({size}, dtype, pinned);
}

at::Tensor upload(const at::Tensor& staged, const at::Tensor& like) {
  if (like.is_cpu()) {
    return staged;
  }
  at::Tensor uploaded = at::empty(staged.sizes(), like.options().dtype(staged.scalar_type()));
#ifdef TORCHQRNN_WITH_CUDA
  // copy_ takes as long to reach this call as the call takes.
  if (like.is_cuda() && staged.nbytes() <= kInlineBytes && is_concrete(uploaded)) {
    const c10::cuda::CUDAGuard guard(like.device());
    C10_CUDA_CHECK(cudaMemcpyAsync(uploaded.data_ptr(), staged.const_data_ptr(), staged.nbytes(),
                                   cudaMemcpyHostToDevice, c10::cuda::getCurrentCUDAStream()));
    return uploaded;
  }
#endif
  return uploaded.copy_(staged, /*non_blocking=*/true);
}

TokenRange token_range(const SequenceLayout& whole, std::int64_t first, std::int64_t count) {
  const auto owners = whole.tokens->accessor<const std::int32_t, 2>()[1];
  std::vector<std::int64_t> lengths(owners[first + count - 1] - owners[first] + 1);
  for (std::int64_t token = first; token < first + count; ++token) {
    ++lengths[owners[token] - owners[first]];
  }
  return {ragged_layout(lengths, *whole.tokens,
                        [](std::int32_t, std::int32_t, std::int32_t token) { return token; }),
          whole.tokens->select(0, 0).narrow(0, first, count).to(at::kLong), owners[first]};
}

}  // namespace torchqrnn::ops
