// Copies that make a GEMM's operands fit the tensor cores, which want rows of whole 16-byte chunks.
//
// One launch does a whole list of copies, and each thread fills one chunk of one target. Under
// bfloat16 autocast, a float32 weight of (40, 10) becomes a bfloat16 one of (40, 16). Each row is
// then two chunks: the first has 8 rounded weights, and the second has 2 and then 6 zeros.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/arrays.h"

namespace torchqrnn::kernels::cuda {

/// From any three-dimensional array to a contiguous one, with zeros where it is larger.
struct Copy {
  Strided source;
  const void* addend = nullptr;      ///< Optional, and laid out as the source is.
  std::int64_t source_is_float = 0;  ///< Otherwise it has the target's element.
  std::int64_t sizes[3] = {};
  void* target = nullptr;
  std::int64_t target_sizes[3] = {};
};

/// Enough for the parameters of five layers, and an input.
inline constexpr int kMaxCopies = 16;

struct Copies {
  Copy of[kMaxCopies];
  std::int64_t count = 0;
};

/// All in one launch.
void launch_copies(const Copies& copies, Element element, cudaStream_t stream);

struct Transpose {
  const void* source;  ///< Contiguous (rows, columns).
  void* target;        ///< (columns, pitch).
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;
};

void launch_transpose(const Transpose& args, Element element, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
