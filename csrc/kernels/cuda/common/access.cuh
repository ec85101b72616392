// Predicated global loads and stores of 1 to 16 bytes.
//
// They are volatile assembly because the compiler otherwise moves each load down to its first
// use, which turns one round trip to memory into several.
#pragma once

#include <cstdint>
#include <type_traits>

namespace torchqrnn::kernels::cuda {

template <int Bytes>
using Bits =
    std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2, std::uint32_t>>;

#define TORCHQRNN_IF(condition, instruction) \
  "{.reg .pred p; setp.ne.b32 p, " condition ", 0; @p " instruction ";}"

/// The assembler may still move a load down, unless it is `InOrder`. Only wide loads can be.
template <int Bytes, bool InOrder = false>
__device__ __forceinline__ Bits<Bytes> load_or_zero(const void* source, int wanted) {
  Bits<Bytes> bits{};
  if constexpr (Bytes == 16 && InOrder) {
    asm volatile(TORCHQRNN_IF("%5", "ld.volatile.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(source), "r"(wanted));
  } else if constexpr (Bytes == 8 && InOrder) {
    asm volatile(TORCHQRNN_IF("%3", "ld.volatile.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(bits.x), "+r"(bits.y)
                 : "l"(source), "r"(wanted));
  } else if constexpr (Bytes == 16) {
    asm volatile(TORCHQRNN_IF("%5", "ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(source), "r"(wanted));
  } else if constexpr (Bytes == 8) {
    asm volatile(TORCHQRNN_IF("%3", "ld.global.nc.v2.b32 {%0, %1}, [%2]")
                 : "+r"(bits.x), "+r"(bits.y)
                 : "l"(source), "r"(wanted));
  } else if constexpr (Bytes == 4) {
    asm volatile(TORCHQRNN_IF("%2", "ld.global.nc.b32 %0, [%1]")
                 : "+r"(bits)
                 : "l"(source), "r"(wanted));
  } else if constexpr (Bytes == 2) {
    asm volatile(TORCHQRNN_IF("%2", "ld.global.nc.u16 %0, [%1]")
                 : "+r"(bits)
                 : "l"(source), "r"(wanted));
  } else {
    asm volatile(TORCHQRNN_IF("%2", "ld.global.nc.u8 %0, [%1]")
                 : "+r"(bits)
                 : "l"(source), "r"(wanted));
  }
  return bits;
}

template <int Bytes>
__device__ __forceinline__ void store_if(void* target, Bits<Bytes> bits, int wanted) {
  if constexpr (Bytes == 16) {
    asm volatile(TORCHQRNN_IF("%5", "st.global.v4.b32 [%4], {%0, %1, %2, %3}")
                 :
                 : "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(target), "r"(wanted)
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile(TORCHQRNN_IF("%3", "st.global.v2.b32 [%2], {%0, %1}")
                 :
                 : "r"(bits.x), "r"(bits.y), "l"(target), "r"(wanted)
                 : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile(TORCHQRNN_IF("%2", "st.global.b32 [%1], %0")
                 :
                 : "r"(bits), "l"(target), "r"(wanted)
                 : "memory");
  } else {
    static_assert(Bytes == 2);
    asm volatile(TORCHQRNN_IF("%2", "st.global.u16 [%1], %0")
                 :
                 : "r"(bits), "l"(target), "r"(wanted)
                 : "memory");
  }
}

#undef TORCHQRNN_IF

}  // namespace torchqrnn::kernels::cuda
