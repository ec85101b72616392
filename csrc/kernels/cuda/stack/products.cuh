// A warp's products on the tensor cores. It loads its operands straight from the cache, as it
// may take the terms of a sum in any order. A null row holds zeros.
//
// Four lanes are a quad. Quad g holds the units 2g and 2g + 1, and its lane q their sums for the
// warp's tokens 8q to 8q + 7.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/stack/tiling.h"

namespace torchqrnn::kernels::cuda::stack {

inline constexpr int kSteps = 8;

__device__ __forceinline__ int lane() {
  return threadIdx.x % kWarp;
}
__device__ __forceinline__ int quad() {
  return lane() / 4;
}
__device__ __forceinline__ int quad_lane() {
  return threadIdx.x % 4;
}

template <typename T>
__device__ __forceinline__ const T* from_lane(const T* pointer, int source) {
  return reinterpret_cast<const T*>(
      __shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(pointer), source));
}

/// 16 rows by 32 columns, as four of the instruction's tiles.
struct Sums {
  float tiles[4][4];

  __device__ __forceinline__ float& at(int step, int u) {
    return tiles[step / 2][2 * u + step % 2];
  }
};

/// Two terms of the sums of a lane's two rows, or of one column.
template <typename T>
struct Terms {
  std::uint32_t of[2];

  __device__ __forceinline__ Terms(float first, float second) : of{tf32(first), tf32(second)} {}

  /// The tensor cores truncate. This adds half of the last place on average, in one instruction
  /// where the conversion takes three.
  static __device__ __forceinline__ std::uint32_t tf32(float value) {
    return __float_as_uint(sizeof(T) == 4 ? value * (1 + 0x1.7p-12F) : value);
  }
};

template <typename T>
__device__ __forceinline__ void multiply(float (&tile)[4], const Terms<T>& first_row,
                                         const Terms<T>& second_row, const Terms<T>& column) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(tile[0]), "+f"(tile[1]), "+f"(tile[2]), "+f"(tile[3])
      : "r"(first_row.of[0]), "r"(second_row.of[0]), "r"(first_row.of[1]), "r"(second_row.of[1]),
        "r"(column.of[0]), "r"(column.of[1]));
#else
  __trap();
#endif
}

/// A lane's 8 of the next 32 elements of a row, which ends with a whole chunk of 16 bytes.
template <typename T>
class Slab {
 public:
  static constexpr int kChunk = 16 / sizeof(T);

  static __device__ __forceinline__ int place(int term) {
    return (term / kChunk * 4 + quad_lane()) * kChunk + term % kChunk;
  }

  __device__ __forceinline__ void load(const T* row, int first, int end) {
#pragma unroll
    for (int term = 0; term < kSteps; term += kChunk) {
      chunks_[term / kChunk] = Packed<T, kChunk>::template load<Load::Written>(
          row + first + place(term), row != nullptr && first + place(term) < end);
    }
  }

  __device__ __forceinline__ Terms<T> terms(int first) const {
    return {chunks_[first / kChunk][first % kChunk], chunks_[first / kChunk][first % kChunk + 1]};
  }

 private:
  Packed<T, kChunk> chunks_[kSteps / kChunk];
};

/// The rows of the warp's tokens, of which each lane gives its own.
template <typename T>
class Columns {
 public:
  __device__ __forceinline__ explicit Columns(const T* own) {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      rows_[tile] = from_lane(own, quad() / 2 * kSteps + 2 * tile + quad() % 2);
    }
  }

  __device__ __forceinline__ void load(int first, int end) {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      slabs_[tile].load(rows_[tile], first, end);
    }
  }

  __device__ __forceinline__ void add_to(Sums& sums, int term, const Terms<T>& first_row,
                                         const Terms<T>& second_row) const {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      multiply(sums.tiles[tile], first_row, second_row, slabs_[tile].terms(term));
    }
  }

 private:
  const T* rows_[4];
  Slab<T> slabs_[4];
};

/// For two gates of a pair, whose rows of weights these are.
template <typename T>
__device__ __forceinline__ void add_gates(Sums (&sums)[2], const T* const (&weights)[4],
                                          const T* token, int depth) {
  Columns<T> columns(token);
  const int end = __any_sync(~0U, token != nullptr) ? depth : 0;
#pragma unroll 1
  for (int first = 0; first < end; first += kWarp) {
    Slab<T> rows[4];
    columns.load(first, end);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      rows[r].load(weights[r], first, end);
    }
#pragma unroll
    for (int term = 0; term < kSteps; term += 2) {
      columns.add_to(sums[0], term, rows[0].terms(term), rows[1].terms(term));
      columns.add_to(sums[1], term, rows[2].terms(term), rows[3].terms(term));
    }
  }
}

/// The way back, for up to two neighbouring columns of a weight that has `depth` rows.
template <typename T>
__device__ __forceinline__ void add_grads(Sums& sums, const T* weights, int pitch, int count,
                                          const T* token, int depth) {
  Columns<T> columns(token);
  const int end = __any_sync(~0U, token != nullptr) ? depth : 0;
#pragma unroll 1
  for (int first = 0; first < end; first += kWarp) {
    Packed<T, 1> values[2][kSteps];
    columns.load(first, end);
#pragma unroll
    for (int term = 0; term < kSteps; ++term) {
      const int row = first + Slab<T>::place(term);
#pragma unroll
      for (int u = 0; u < 2; ++u) {
        values[u][term] = Packed<T, 1>::load(weights + row * pitch + u, u < count && row < end);
      }
    }
#pragma unroll
    for (int term = 0; term < kSteps; term += 2) {
      columns.add_to(sums, term, {values[0][term][0], values[0][term + 1][0]},
                     {values[1][term][0], values[1][term + 1][0]});
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::stack
