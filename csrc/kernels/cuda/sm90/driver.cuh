// What the host asks of CUDA for Hopper's kernels: maps for TMA, and launches that overlap.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>

namespace torchqrnn::kernels::cuda::sm90 {

/// Describes an array to TMA, with its contiguous dimension first and the others' strides in bytes.
/// A box arrives as swizzled lines, with zeros for what lies outside, and float32 rounded to TF32.
template <typename T, int Rank>
bool describe_array(CUtensorMap& map, const void* data, const std::array<cuuint64_t, Rank>& sizes,
                    const std::array<cuuint64_t, Rank - 1>& strides,
                    const std::array<cuuint32_t, Rank>& box) {
  // Asked of the runtime, so that the library loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                     nullptr);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  std::array<cuuint32_t, Rank> steps;
  steps.fill(1);
  return encode != nullptr &&
         encode(&map,
                sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                Rank, const_cast<void*>(data), sizes.data(), strides.data(), box.data(),
                steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/// The kernel may start before the one ahead of it has ended, so it must call
/// cudaGridDependencySynchronize before it reads what that one writes.
template <typename Kernel, typename... Arguments>
cudaError_t launch_overlapping(Kernel kernel, dim3 blocks, dim3 threads, int shared_bytes,
                               cudaStream_t stream, const Arguments&... arguments) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads,  static_cast<std::size_t>(shared_bytes),
                                  stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace torchqrnn::kernels::cuda::sm90
