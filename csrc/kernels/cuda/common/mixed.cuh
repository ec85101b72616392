// Reads and writes a parameter or its gradient, which under autocast stays in float32.
#pragma once

#include "kernels/cuda/common/packed.cuh"

namespace torchqrnn::kernels::cuda {

/// An element on its way from memory, or zero. Only `value` waits for it.
template <typename T>
class Reading {
 public:
  __device__ __forceinline__ Reading(const Mixed& array, int index, bool wanted)
      : own_(load<T>(array, index, wanted && !is_float(array))),
        float_(load<float>(array, index, wanted && is_float(array))) {}

  __device__ __forceinline__ Accumulator<T> value() const {
    return sizeof(T) == 2 ? own_[0] + float_[0] : own_[0];
  }

 private:
  static __device__ __forceinline__ bool is_float(const Mixed& array) {
    return sizeof(T) == 2 && array.is_float != 0;
  }

  template <typename Stored>
  static __device__ __forceinline__ Packed<Stored, 1> load(const Mixed& array, int index,
                                                           bool wanted) {
    return Packed<Stored, 1>::load(static_cast<const Stored*>(array.data) + index,
                                   wanted && array.data != nullptr);
  }

  Packed<T, 1> own_;
  Packed<float, 1> float_;
};

template <typename T>
__device__ __forceinline__ void write(const Mixed& array, std::int64_t index, float value) {
  if (sizeof(T) == 2 && array.is_float != 0) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<T*>(array.data)[index] = T(value);
  }
}

}  // namespace torchqrnn::kernels::cuda
