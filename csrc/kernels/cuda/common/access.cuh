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

#define TORCHQRNN_WIDE_LOAD(instruction)                                          \
  if constexpr (Bytes == 16) {                                                    \
    asm volatile(TORCHQRNN_IF("%5", instruction ".v4.b32 {%0, %1, %2, %3}, [%4]") \
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)         \
                 : "l"(source), "r"(wanted));                                     \
  } else {                                                                        \
    asm volatile(TORCHQRNN_IF("%3", instruction ".v2.b32 {%0, %1}, [%2]")         \
                 : "+r"(bits.x), "+r"(bits.y)                                     \
                 : "l"(source), "r"(wanted));                                     \
  }

/// Only wide loads have a choice.
enum class Load : std::uint8_t {
  ReadOnly,  ///< The assembler may still move it down.
  InOrder,   ///< It may not.
  Written,   ///< Of what this kernel has stored.
};

template <int Bytes, Load How = Load::ReadOnly>
__device__ __forceinline__ Bits<Bytes> load_or_zero(const void* source, int wanted) {
  Bits<Bytes> bits{};
  if constexpr (Bytes >= 8 && How == Load::InOrder) {
    TORCHQRNN_WIDE_LOAD("ld.volatile.global")
  } else if constexpr (Bytes >= 8 && How == Load::Written) {
    TORCHQRNN_WIDE_LOAD("ld.global")
  } else if constexpr (Bytes >= 8) {
    TORCHQRNN_WIDE_LOAD("ld.global.nc")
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

#undef TORCHQRNN_WIDE_LOAD
#undef TORCHQRNN_IF

}  // namespace torchqrnn::kernels::cuda
