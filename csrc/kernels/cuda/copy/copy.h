// Copies that make operands fit the tensor cores: cast, padded with zeros, or transposed.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/arrays.h"

namespace torchqrnn::kernels::cuda {

/// From any three-dimensional array to a contiguous and aligned one, with zeros where it is larger.
struct Copy {
  Strided source;
  std::int64_t source_is_float = 0;  ///< Otherwise it has the target's element.
  std::int64_t sizes[3] = {};
  void* target = nullptr;
  std::int64_t target_sizes[3] = {};
};

/// Enough for a level of one stage: an input, and each direction's weight, bias and history.
inline constexpr int kMaxCopies = 7;

struct Copies {
  Copy of[kMaxCopies];
  std::int64_t count = 0;
};

/// All in one launch.
void launch_copies(const Copies& copies, Element element, cudaStream_t stream);

struct Transpose {
  const float* source;  ///< Contiguous (rows, columns).
  float* target;        ///< (columns, pitch).
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;
};

void launch_transpose(const Transpose& args, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
