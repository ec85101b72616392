// The tensor cores' instructions. A warp group starts each together, and it runs on by itself.
#pragma once

#include "kernels/cuda/sm90/instructions.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// Describes lines of 128 swizzled bytes to `multiply`. Adding 1 moves on by 16 bytes.
__device__ __forceinline__ std::uint64_t describe_operand(const void* lines) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  constexpr std::uint64_t kEightLines = (8 * 128ULL / 16) << 32;
  return kSwizzle128 | kEightLines | (shared_address(lines) & 0x3FFFF) / 16;
}

/// The same for `multiply_transposed`, where a line has 64 rows at one depth. The next 64 rows lie
/// `bytes` further on.
__device__ __forceinline__ std::uint64_t describe_transposed(const void* lines, unsigned bytes) {
  return describe_operand(lines) | std::uint64_t{bytes / 16} << 16;
}

__device__ __forceinline__ std::uint32_t round_to_tf32(float value) {
  std::uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// clang-format off
#define TORCHQRNN_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define TORCHQRNN_16(n) TORCHQRNN_4(n), TORCHQRNN_4(n + 4), TORCHQRNN_4(n + 8), TORCHQRNN_4(n + 12)
#define TORCHQRNN_48(n) TORCHQRNN_16(n), TORCHQRNN_16(n + 16), TORCHQRNN_16(n + 32)
#define TORCHQRNN_64(n) TORCHQRNN_48(n), TORCHQRNN_16(n + 48)
#define TORCHQRNN_TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" \
  #tens "7, %" #tens "8, %" #tens "9, "
#define TORCHQRNN_FIRST_48 TORCHQRNN_TEN() TORCHQRNN_TEN(1) TORCHQRNN_TEN(2) TORCHQRNN_TEN(3) \
  "%40, %41, %42, %43, %44, %45, %46, %47"
#define TORCHQRNN_FIRST_64 TORCHQRNN_FIRST_48 ", %48, %49, " TORCHQRNN_TEN(5) "%60, %61, %62, %63"
#define TORCHQRNN_FIRST_128 TORCHQRNN_FIRST_64 ", %64, %65, %66, %67, %68, %69, " \
  TORCHQRNN_TEN(7) TORCHQRNN_TEN(8) TORCHQRNN_TEN(9) TORCHQRNN_TEN(10) TORCHQRNN_TEN(11) \
  "%120, %121, %122, %123, %124, %125, %126, %127"
#define TORCHQRNN_MULTIPLY(types, options) \
  if constexpr (Count == 48) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96" types " {" TORCHQRNN_FIRST_48 \
                 "}, %48, %49, 1, 1, 1" options ";" : TORCHQRNN_48(0) : "l"(left), "l"(right)); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" TORCHQRNN_FIRST_64 \
                 "}, %64, %65, 1, 1, 1" options ";" : TORCHQRNN_64(0) : "l"(left), "l"(right)); \
  }
#define TORCHQRNN_MULTIPLY_TRANSPOSED(types) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256" types " {" TORCHQRNN_FIRST_128 \
               "}, %128, %129, 1, 1, 1, 1, 1;" \
               : TORCHQRNN_64(0), TORCHQRNN_64(64) : "l"(left), "l"(right));
// clang-format on

/// Starts sums += left · rightᵀ over 32 bytes of depth, with 64 rows on the left.
template <typename T, int Count>
__device__ __forceinline__ void multiply(float (&sums)[Count], std::uint64_t left,
                                         std::uint64_t right) {
  static_assert(Count == 48 || Count == 64);
  if constexpr (std::is_same_v<T, float>) {
    TORCHQRNN_MULTIPLY("k8.f32.tf32.tf32", "")
  } else if constexpr (std::is_same_v<T, __half>) {
    TORCHQRNN_MULTIPLY("k16.f32.f16.f16", ", 0, 0")
  } else {
    TORCHQRNN_MULTIPLY("k16.f32.bf16.bf16", ", 0, 0")
  }
}

/// The same in TF32, with the left operand in registers. Lane 4·r + d of a warp has rows r and
/// r + 8 of the warp's 16, first at depth d and then at depth d + 4.
__device__ __forceinline__ void multiply(float (&sums)[64], const uint2 (&left)[2],
                                         std::uint64_t right) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 {" TORCHQRNN_FIRST_64
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1;"
               : TORCHQRNN_64(0)
               : "r"(left[0].x), "r"(left[0].y), "r"(left[1].x), "r"(left[1].y), "l"(right));
}

/// The same for halves whose depth is not contiguous, with 256 rows on the right.
template <typename T>
__device__ __forceinline__ void multiply_transposed(float (&sums)[128], std::uint64_t left,
                                                    std::uint64_t right) {
  if constexpr (std::is_same_v<T, __half>) {
    TORCHQRNN_MULTIPLY_TRANSPOSED("k16.f32.f16.f16")
  } else {
    TORCHQRNN_MULTIPLY_TRANSPOSED("k16.f32.bf16.bf16")
  }
}

#undef TORCHQRNN_MULTIPLY_TRANSPOSED
#undef TORCHQRNN_MULTIPLY
#undef TORCHQRNN_FIRST_128
#undef TORCHQRNN_FIRST_64
#undef TORCHQRNN_FIRST_48
#undef TORCHQRNN_TEN
#undef TORCHQRNN_64
#undef TORCHQRNN_48
#undef TORCHQRNN_16
#undef TORCHQRNN_4

/// The compiler does not know that GEMMs run on, so it must not move the sums across this.
template <int Gates, int Count>
__device__ __forceinline__ void hold(float (&sums)[Gates][Count]) {
#pragma unroll
  for (int i = 0; i < Gates * Count; ++i) {
    asm volatile("" : "+f"(sums[i / Count][i % Count])::"memory");
  }
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int StillRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

}  // namespace torchqrnn::kernels::cuda::sm90
