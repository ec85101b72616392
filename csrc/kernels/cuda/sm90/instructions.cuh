// Hopper's instructions that cuda::ptx lacks, or offers only with a fence across the cluster.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

namespace torchqrnn::kernels::cuda::sm90 {

namespace ptx = ::cuda::ptx;

using Barrier = std::uint64_t;

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ std::uint32_t address_in(int rank, const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// Tells the compiler that a whole warp has this value, which then needs no thread's registers.
template <typename Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(~0U, value, 0);
}

/// True in one lane of a warp.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void wait_for(Barrier& barrier, unsigned parity) {
#pragma unroll 1
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity)) {
  }
}

__device__ __forceinline__ void arrive_in(int rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier))
               : "memory");
}

/// Writes two words in block `rank`, and completes its barrier when they have landed.
__device__ __forceinline__ void send_to(int rank, void* target, Barrier& barrier, int first,
                                        int second) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 8;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
          address_in(rank, target)),
      "r"(address_in(rank, &barrier)), "r"(first), "r"(second)
      : "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int Threads>
__device__ __forceinline__ void sync_named(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

template <int Threads>
__device__ __forceinline__ void arrive_named(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

/// In one instruction, where the compiler would spend five on 64-bit arithmetic.
template <typename T>
__device__ __forceinline__ T* row_address(T* first, int row, int row_bytes) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first));
  return address;
}

/// Starts a copy of 16 bytes to shared memory, or of zeros without reading `source`.
__device__ __forceinline__ void copy_or_zero(void* target, const void* source, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          shared_address(target)),
      "l"(source), "r"(static_cast<int>(wanted))
      : "memory");
}

__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// A warp stores four 8 × 8 matrices of halves, transposed. Each lane says where one row goes.
__device__ __forceinline__ void store_transposed(void* row, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// Describes rows of 128 swizzled bytes to `multiply`. Adding 1 moves on by 16 bytes.
__device__ __forceinline__ std::uint64_t describe_operand(const void* rows) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  constexpr std::uint64_t kEightRows = (8 * 128ULL / 16) << 32;
  return kSwizzle128 | kEightRows | (shared_address(rows) & 0x3FFFF) / 16;
}

// clang-format off
#define TORCHQRNN_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define TORCHQRNN_16(n) TORCHQRNN_4(n), TORCHQRNN_4(n + 4), TORCHQRNN_4(n + 8), TORCHQRNN_4(n + 12)
#define TORCHQRNN_FIRST_48 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TORCHQRNN_MULTIPLY(types, options) \
  if constexpr (Count == 48) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96" types " {" TORCHQRNN_FIRST_48 \
                 "}, %48, %49, 1, 1, 1" options ";" \
                 : TORCHQRNN_16(0), TORCHQRNN_16(16), TORCHQRNN_16(32) : "l"(left), "l"(right)); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" TORCHQRNN_FIRST_48 \
                 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
                 "%63}, %64, %65, 1, 1, 1" options ";" \
                 : TORCHQRNN_16(0), TORCHQRNN_16(16), TORCHQRNN_16(32), TORCHQRNN_16(48) \
                 : "l"(left), "l"(right)); \
  }
// clang-format on

/// A warp group starts sums += left · rightᵀ over 32 bytes of depth, with 64 rows on the left.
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

#undef TORCHQRNN_MULTIPLY
#undef TORCHQRNN_FIRST_48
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
