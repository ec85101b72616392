// A block's GEMM of 64 rows on the tensor cores, through a ring of slabs in shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <bit>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/stack/tiling.h"

namespace torchqrnn::kernels::cuda::stack {

template <typename T>
inline constexpr int kChunk = 16 / sizeof(T);

/// The terms of each sum that a slab holds.
template <typename T>
inline constexpr int kSlabTerms = kSlabBytes / sizeof(T);

__device__ __forceinline__ char* ring() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

/// 16 lines by 32 bytes of terms, as the tensor cores take a left factor or two right ones.
struct Fragment {
  std::uint32_t of[4];
};

#define TORCHQRNN_MULTIPLY(shape, type)                                                 \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
      : "r"(left.of[0]), "r"(left.of[1]), "r"(left.of[2]), "r"(left.of[3]), "r"(first), \
        "r"(second))

/// 16 rows by 8 columns.
template <typename T>
__device__ __forceinline__ void mma(float (&sums)[4], const Fragment& left, std::uint32_t first,
                                    std::uint32_t second) {
  if constexpr (sizeof(T) == 4) {
    TORCHQRNN_MULTIPLY("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    TORCHQRNN_MULTIPLY("m16n8k16", "f16");
  } else {
    TORCHQRNN_MULTIPLY("m16n8k16", "bf16");
  }
}

#undef TORCHQRNN_MULTIPLY

/// One factor's part of a slab: lines along the sum, or lines across it. They are padded so that
/// the tensor cores' loads meet in no bank.
template <typename T, int Width, bool AlongSum>
struct Operand {
  static constexpr int kLines = AlongSum ? Width : kSlabTerms<T>;
  static constexpr int kLength = AlongSum ? kSlabTerms<T> : Width;
  static constexpr int kPitch = kLength + (AlongSum ? kChunk<T> : 8);
  static constexpr unsigned kLineThreads = kThreads / kLines;
  static_assert(kLines * kPitch * sizeof(T) <= kOperandBytes);

  T* data;

  /// The one that this thread helps to fill.
  static __device__ __forceinline__ int line() { return threadIdx.x / kLineThreads; }

  __device__ __forceinline__ Fragment fragment(int across, int term) const {
    const unsigned lane = threadIdx.x % kWarp;
    Fragment loaded;
    if constexpr (AlongSum) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(loaded.of[0]), "=r"(loaded.of[1]), "=r"(loaded.of[2]), "=r"(loaded.of[3])
                   : "r"(address(across + lane % 16, term + lane / 16 * kChunk<T>)));
    } else if constexpr (sizeof(T) == 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(loaded.of[0]), "=r"(loaded.of[1]), "=r"(loaded.of[2]), "=r"(loaded.of[3])
                   : "r"(address(term + lane / 16 * 8 + lane % 8, across + (lane & 8))));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        loaded.of[i] = __float_as_uint(
            data[(term + lane % 4 + i / 2 * 4) * kPitch + across + lane / 4 + i % 2 * 8]);
      }
    }
    // The tensor cores truncate to TF32. This adds half of its last place on average, in one
    // instruction where the conversion takes three.
#pragma unroll
    for (int i = 0; i < (sizeof(T) == 4 ? 4 : 0); ++i) {
      loaded.of[i] = __float_as_uint(__uint_as_float(loaded.of[i]) * (1 + 0x1.7p-12F));
    }
    return loaded;
  }

  /// Starts to copy that line, with zeros after the chunk that holds its last element.
  __device__ __forceinline__ void fill(const T* source, int count) const {
#pragma unroll
    for (int first = 0; first < kLength; first += kLineThreads * kChunk<T>) {
      const int offset = first + threadIdx.x % kLineThreads * kChunk<T>;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(line(), offset)),
                   "l"(source + offset), "r"(offset < count ? 16 : 0));
    }
  }

  __device__ __forceinline__ void fill_unaligned(const T* source, int count) const {
#pragma unroll
    for (int first = 0; first < kLength; first += kLineThreads) {
      const int offset = first + threadIdx.x % kLineThreads;
      data[line() * kPitch + offset] = Packed<T, 1>::load(source + offset, offset < count)[0];
    }
  }

  __device__ __forceinline__ unsigned address(int of_line, int element) const {
    return __cvta_generic_to_shared(data) + (of_line * kPitch + element) * sizeof(T);
  }
};

/// Each warp has 16 rows and half of the columns.
template <typename T, int Columns, bool LeftAlongSum, bool RightAlongSum>
class BlockGemm {
 public:
  using Left = Operand<T, kTile, LeftAlongSum>;
  using Right = Operand<T, Columns, RightAlongSum>;

  /// It can also sum each of the left factor's rows.
  __device__ __forceinline__ explicit BlockGemm(bool sums_rows = false)
      : sums_rows_(sums_rows && column() == 0) {}

  /// Calls `load(left, right)` for each slab in turn.
  template <typename Load>
  __device__ __forceinline__ void add(int slabs, const Load& load) {
    __syncthreads();
#pragma unroll 1
    for (int next = 0; next < slabs + kSlabs - 1; ++next) {
      const int ready = next - (kSlabs - 1);
      if (ready >= 0) {
        __pipeline_wait_prior(kSlabs - 2);
        __syncthreads();
      }
      if (next < slabs) {
        load(Left{operand(next, 0)}, Right{operand(next, 1)});
      }
      __pipeline_commit();
      if (ready >= 0) {
        multiply({operand(ready, 0)}, {operand(ready, 1)});
      }
    }
  }

  /// The rows' sums come after the last column.
  __device__ __forceinline__ void store(float* target, int pitch) const {
    const int lane = threadIdx.x % kWarp;
    target += (row() + lane / 4) * pitch + lane % 4 * 2;
#pragma unroll
    for (int part = 0; part <= kParts; ++part) {
      if (float* row_start = target + (part < kParts ? column() + 8 * part : Columns);
          part < kParts || sums_rows_) {
        *reinterpret_cast<float2*>(row_start) = {sums_[part][0], sums_[part][1]};
        *reinterpret_cast<float2*>(row_start + 8 * pitch) = {sums_[part][2], sums_[part][3]};
      }
    }
  }

  static constexpr int kPitch = Columns + 8;

  /// For every thread to read, until the next GEMM.
  __device__ __forceinline__ const float* shared() const {
    auto* results = reinterpret_cast<float*>(ring());
    __syncthreads();
    store(results, kPitch);
    __syncthreads();
    return results;
  }

 private:
  static constexpr int kParts = Columns / 16;

  static __device__ __forceinline__ int row() { return threadIdx.x / kWarp % 4 * 16; }
  static __device__ __forceinline__ int column() { return threadIdx.x / kWarp / 4 * Columns / 2; }

  static __device__ __forceinline__ T* operand(unsigned slab, int side) {
    return reinterpret_cast<T*>(ring() + (slab % kSlabs * 2 + side) * kOperandBytes);
  }

  __device__ __forceinline__ void multiply(const Left& left, const Right& right) {
#pragma unroll
    for (int term = 0; term < kSlabTerms<T>; term += 2 * kChunk<T>) {
      const Fragment rows = left.fragment(row(), term);
#pragma unroll
      for (int part = 0; part < kParts; part += 2) {
        const Fragment columns = right.fragment(column() + 8 * part, term);
        mma<T>(sums_[part], rows, columns.of[0], columns.of[2]);
        mma<T>(sums_[part + 1], rows, columns.of[1], columns.of[3]);
      }
      if (sums_rows_) {
        const auto one = std::bit_cast<std::uint32_t>(Packed<T, 1>::round({1}).words[0]);
        const std::uint32_t ones = sizeof(T) == 2 ? one * 0x10001 : one;
        mma<T>(sums_[kParts], rows, ones, ones);
      }
    }
  }

  const bool sums_rows_;
  float sums_[kParts + 1][4] = {};
};

}  // namespace torchqrnn::kernels::cuda::stack
