// What every CUDA kernel assumes of its blocks and its accesses.
#pragma once

#include "kernels/arrays.h"

namespace torchqrnn::kernels::cuda {

inline constexpr int kMaxThreads = 256;

struct BatchSizes {
  std::int64_t steps;  ///< Of a ragged batch, those of all its sequences.
  std::int64_t sequences;
  bool is_ragged = false;

  std::int64_t tokens() const { return is_ragged ? steps : steps * sequences; }
};

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Whether `width` neighbouring units of the array can always be moved by one aligned access.
inline bool is_vectorizable(const Strided& array, int width, int element_bytes) {
  return array.data == nullptr ||
         (array.unit == 1 && array.step % width == 0 && array.batch % width == 0 &&
          is_aligned(array.data, width * element_bytes));
}

}  // namespace torchqrnn::kernels::cuda
