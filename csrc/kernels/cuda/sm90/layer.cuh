// The kernel, which puts scheduler, main loop and an epilogue together, and its launch.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/sm90/loaders.cuh"
#include "kernels/cuda/sm90/main_loop.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// A block starts with 168 registers per thread, and the loader gives most of its own away.
inline constexpr int kConsumerRegisters = 240;
inline constexpr int kLoaderRegisters = 3 * 168 - kConsumers * kConsumerRegisters;

template <typename T, typename R, typename Epilogue>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kBlockThreads, 1)
    fused_layer(const __grid_constant__ LayerArgs args,
                const __grid_constant__ WeightMaps<R> maps) {
  auto& shared = Shared<T, R>::get();
  shared.initialize();
  // The kernel starts while its tables are still being filled.
  cudaGridDependencySynchronize();
  const unsigned warp = uniform(threadIdx.x / 32);
  const unsigned group = warp / kGroupWarps;
  if (group == kConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoaderRegisters));
    if (warp % kGroupWarps < kGatherThreads / 32) {
      gather_inputs<T, R>(args);
    } else if (warp % kGroupWarps == kGatherThreads / 32) {
      load_weights<T, R>(args, maps);
    } else if (threadIdx.x % 32 == 0 && blockIdx.x % kClusterBlocks == 0) {
      schedule<Epilogue::kBackward>(args, shared);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    for_each_job(shared, group, kConsumers, [&](const Job& job, unsigned iteration) {
      Epilogue epilogue(args, job);
      typename Shared<T, R>::Sums sums;
      epilogue.work.start_from_biases(sums);
      multiply_job<T, R>(args, iteration, sums);
      epilogue.finish(sums);
    });
  }
  // The other block may still signal to this one.
  sync_cluster();
}

/// With an odd count of units, the last pair reads the row of zeros that pads the weight.
template <typename T, typename R>
bool describe_weights(CUtensorMap& map, const void* weight, const Window& window, int units,
                      int gate) {
  // Asked of the runtime, so that the library loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                     nullptr);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const auto size = [](int count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t tap_bytes = size(window.features) * sizeof(T);
  const cuuint64_t row_bytes = tap_bytes * size(window.taps);
  const auto bytes_to = [&](int own_gate, int unit) {
    return gate_row<R>(own_gate, unit, units) * row_bytes;
  };
  constexpr bool kPairs = R::kUnits == 2;
  const cuuint64_t start = bytes_to(gate, 0);
  const cuuint64_t sizes[] = {size(window.features), size(window.taps),
                              size(kPairs ? (units + 1) / 2 : units), kPairs ? 2 : R::kGates};
  const cuuint64_t strides[] = {tap_bytes, bytes_to(gate, R::kUnits) - start,
                                (kPairs ? bytes_to(gate, 1) : bytes_to(1, 0)) - start};
  const cuuint32_t box[] = {kLineBytes / sizeof(T), 1, kPairs ? kWarpRows / 2 : kUnitsPerLoad,
                            R::kUnits};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return encode != nullptr &&
         encode(&map,
                sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4, static_cast<char*>(const_cast<void*>(weight)) + start, sizes, strides, box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <typename T, typename R, typename Epilogue>
cudaError_t launch_instance(const LayerArgs& args, cudaStream_t stream) {
  WeightMaps<R> maps{};
  for (int direction = 0; direction < args.tiling.directions; ++direction) {
    for (int source = 0; source < kSources && args.windows[source].taps > 0; ++source) {
      for (int gate = 0; gate < std::ssize(maps.of[0][0]); ++gate) {
        if (!describe_weights<T, R>(maps.of[direction][source][gate],
                                    args.directions[direction].sources[source].weight,
                                    args.windows[source], args.units, gate)) {
          return cudaErrorInvalidValue;
        }
      }
    }
  }
  const auto kernel = fused_layer<T, R, Epilogue>;
  constexpr int kBytes = sizeof(Shared<T, R>);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  const int clusters = std::clamp(args.multiprocessors / kClusterBlocks, 1, args.tiling.tickets());
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(clusters * kClusterBlocks), dim3(kBlockThreads), kBytes, stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, args, maps);
}

template <template <typename, typename, bool> typename Epilogue>
cudaError_t launch_layer(const LayerArgs& args, const Rule& rule, Element element,
                         cudaStream_t stream) {
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling && sizeof(T) <= 4) {
        result = args.sequences.resets.data != nullptr
                     ? launch_instance<T, R, Epilogue<T, R, true>>(args, stream)
                     : launch_instance<T, R, Epilogue<T, R, false>>(args, stream);
      }
    });
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::sm90
