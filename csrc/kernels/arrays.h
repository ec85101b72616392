// Arrays as kernels see them. No torch header may enter the files at this level: nvcc reads them.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TORCHQRNN_INLINE __host__ __device__ __forceinline__
#else
#define TORCHQRNN_INLINE inline __attribute__((always_inline))
#endif

namespace torchqrnn::kernels {

enum class Element : std::uint8_t { Float32, Float64, Float16, BFloat16 };

template <typename Half, typename BFloat16, typename Function>
void with_element_of(Element element, const Function& function) {
  switch (element) {
    case Element::Float32:
      return function.template operator()<float>();
    case Element::Float64:
      return function.template operator()<double>();
    case Element::Float16:
      return function.template operator()<Half>();
    case Element::BFloat16:
      return function.template operator()<BFloat16>();
  }
}

TORCHQRNN_INLINE constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

TORCHQRNN_INLINE constexpr std::int64_t clamped(std::int64_t value, std::int64_t most) {
  return value < 0 ? 0 : (value > most ? most : value);
}

/// A (steps, batch, units) array with strides in elements. `step` is negative in a reversed
/// scan, so that kernels only ever count upwards.
struct Strided {
  void* data = nullptr;
  std::int64_t step = 0;
  std::int64_t batch = 0;
  std::int64_t unit = 0;

  TORCHQRNN_INLINE std::int64_t offset(std::int64_t t, std::int64_t b, std::int64_t h) const {
    return t * step + b * batch + h * unit;
  }

  template <typename T>
  TORCHQRNN_INLINE T* at(std::int64_t t, std::int64_t b, std::int64_t h) const {
    return static_cast<T*>(data) + offset(t, b, h);
  }
};

/// An array in the kernel's element, or in float32. It may be missing.
struct Mixed {
  void* data = nullptr;
  std::int64_t is_float = 0;

  template <typename T, typename Value>
  TORCHQRNN_INLINE Value at(std::int64_t index) const {
    if (data == nullptr) {
      return 0;
    }
    return sizeof(T) == 2 && is_float != 0 ? static_cast<const float*>(data)[index]
                                           : static_cast<Value>(static_cast<const T*>(data)[index]);
  }
};

}  // namespace torchqrnn::kernels
