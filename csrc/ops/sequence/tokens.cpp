#include "ops/sequence/tokens.h"

#include <ATen/EmptyTensor.h>

#include "ops/common/modes.h"

namespace torchqrnn::ops {

at::Tensor staging_vector(std::int64_t size, at::ScalarType dtype, const at::Tensor& like) {
  // A graph would replay the upload from memory that has long been reused.
  TORCH_CHECK(!is_capturing(like),
              "a PackedSequence cannot be captured in a CUDA graph: pass lengths on the GPU");
  // CUDA copies this much along with the command, which costs less than tracking pinned memory.
  constexpr std::int64_t kInlineBytes = 64 << 10;
  const bool pinned =
      like.is_cuda() && size * static_cast<std::int64_t>(c10::elementSize(dtype)) > kInlineBytes;
  // Not through the dispatcher, where torch.func would wrap it and hide its memory.
  return at::detail::empty_cpu({size}, dtype, pinned);
}

}  // namespace torchqrnn::ops
