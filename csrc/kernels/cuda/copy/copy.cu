#include "kernels/cuda/common/geometry.h"
#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/copy/copy.h"

namespace torchqrnn::kernels::cuda {
namespace {

template <typename T>
inline constexpr int kChunk = 16 / sizeof(T);

TORCHQRNN_INLINE std::int64_t elements(const Copy& copy) {
  return copy.target_sizes[0] * copy.target_sizes[1] * copy.target_sizes[2];
}

/// Returns the remainder. A 64-bit division would take longer than the copy.
__device__ __forceinline__ std::int64_t divide(std::int64_t& value, std::int64_t by) {
  const std::int64_t whole = value;
  value = (whole | by) >> 32 == 0 ? static_cast<unsigned>(whole) / static_cast<unsigned>(by)
                                  : whole / by;
  return whole - value * by;
}

/// Fills the 16 bytes of the target that start at element `first`.
template <typename T, typename Source>
__device__ __forceinline__ void copy_chunk(const Copy& copy, std::int64_t first) {
  constexpr int kCount = kChunk<T>;
  std::int64_t outer = first;
  std::int64_t column = divide(outer, copy.target_sizes[2]);
  std::int64_t inner = divide(outer, copy.target_sizes[1]);
  const Source* source = copy.source.at<Source>(outer, inner, column);
  Lanes<Source, kCount> loaded;
  if (outer < copy.sizes[0] && column + kCount <= copy.sizes[2] && copy.source.unit == 1 &&
      copy.addend == nullptr) {
    if (reinterpret_cast<std::uintptr_t>(source) % 16 == 0) {
      loaded = *reinterpret_cast<const Lanes<Source, kCount>*>(source);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        loaded.of[i] = source[i];
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists = outer < copy.sizes[0] && column < copy.sizes[2];
      const std::int64_t offset = copy.source.offset(outer, inner, column);
      loaded.of[i] = exists ? static_cast<const Source*>(copy.source.data)[offset] : Source(0.0F);
      if (exists && copy.addend != nullptr) {
        loaded.of[i] = Accumulator<T>(loaded.of[i]) +
                       Accumulator<T>(static_cast<const Source*>(copy.addend)[offset]);
      }
      column = column + 1 < copy.target_sizes[2] ? column + 1 : 0;
      inner = column > 0 ? inner : (inner + 1 < copy.target_sizes[1] ? inner + 1 : 0);
      outer += column + inner == 0 ? 1 : 0;
    }
  }
  Lanes<T, kCount> chunk;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    chunk.of[i] = T(loaded.of[i]);
  }
  T* target = static_cast<T*>(copy.target) + first;
  if (first + kCount <= elements(copy) && reinterpret_cast<std::uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<Lanes<T, kCount>*>(target) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i < elements(copy)) {
      target[i] = chunk.of[i];
    }
  }
}

/// Where the blocks of each copy begin, and the last one's end.
struct Bounds {
  unsigned of[kMaxCopies + 1];
};

template <typename T>
__global__ void copy_arrays(const __grid_constant__ Copies copies,
                            const __grid_constant__ Bounds bounds) {
  int index = 0;
  while (blockIdx.x >= bounds.of[index + 1]) {
    ++index;
  }
  const Copy& copy = copies.of[index];
  const std::int64_t first =
      (std::int64_t{blockIdx.x - bounds.of[index]} * kMaxThreads + threadIdx.x) * kChunk<T>;
  if (first >= elements(copy)) {
    return;
  }
  if (sizeof(T) == 2 && copy.source_is_float != 0) {
    copy_chunk<T, std::conditional_t<sizeof(T) == 2, float, T>>(copy, first);
  } else {
    copy_chunk<T, T>(copy, first);
  }
}

constexpr int kSquare = 64;
constexpr int kLinesAtOnce = kMaxThreads / kSquare;

template <typename T>
__global__ void transpose(const __grid_constant__ Transpose args, unsigned squares_across) {
  __shared__ Accumulator<T> square[kSquare][kSquare + 1];
  const std::int64_t top = std::int64_t{blockIdx.x / squares_across} * kSquare;
  const std::int64_t left = std::int64_t{blockIdx.x % squares_across} * kSquare;
  const int along = threadIdx.x % kSquare;
  const int first_line = threadIdx.x / kSquare;
  Packed<T, 1> values[kSquare / kLinesAtOnce];
#pragma unroll
  for (int i = 0; i < kSquare / kLinesAtOnce; ++i) {
    const std::int64_t row = top + first_line + i * kLinesAtOnce;
    values[i] =
        Packed<T, 1>::load(static_cast<const T*>(args.source) + row * args.columns + left + along,
                           row < args.rows && left + along < args.columns);
  }
#pragma unroll
  for (int i = 0; i < kSquare / kLinesAtOnce; ++i) {
    square[first_line + i * kLinesAtOnce][along] = values[i][0];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSquare / kLinesAtOnce; ++i) {
    const int line = first_line + i * kLinesAtOnce;
    if (left + line < args.columns && top + along < args.pitch) {
      static_cast<T*>(args.target)[(left + line) * args.pitch + top + along] =
          T(square[along][line]);
    }
  }
}

}  // namespace

void launch_copies(const Copies& copies, Element element, cudaStream_t stream) {
  with_element(element, [&]<typename T>() {
    Bounds bounds{};
    for (int i = 0; i < copies.count; ++i) {
      bounds.of[i + 1] = bounds.of[i] + ceil_div(elements(copies.of[i]), kMaxThreads * kChunk<T>);
    }
    copy_arrays<T><<<bounds.of[copies.count], kMaxThreads, 0, stream>>>(copies, bounds);
  });
}

void launch_transpose(const Transpose& args, Element element, cudaStream_t stream) {
  const std::int64_t across = ceil_div(args.columns, kSquare);
  with_element(element, [&]<typename T>() {
    transpose<T><<<ceil_div(args.pitch, kSquare) * across, kMaxThreads, 0, stream>>>(args, across);
  });
}

}  // namespace torchqrnn::kernels::cuda
