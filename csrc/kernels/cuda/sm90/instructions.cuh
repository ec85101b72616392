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

/// A warp group keeps this many registers for each thread, and another may take the rest.
template <int Count>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// In one instruction, where the compiler would spend five on 64-bit arithmetic.
template <typename T>
__device__ __forceinline__ T* row_address(T* first, int row, int row_bytes) {
  T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first));
  return address;
}

__device__ __forceinline__ void prefetch_to_l2(const void* first, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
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

}  // namespace torchqrnn::kernels::cuda::sm90
