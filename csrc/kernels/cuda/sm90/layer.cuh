// The kernel, which puts scheduler, main loop and an epilogue together, and its launch.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/sm90/driver.cuh"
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
  // This kernel may have started early, and so may the next.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const unsigned warp = uniform(threadIdx.x / 32);
  const unsigned group = warp / kGroupWarps;
  if (group == kConsumers) {
    give_registers<kLoaderRegisters>();
    if (warp % kGroupWarps < kGatherThreads / 32) {
      gather_inputs<T, R>(args);
    } else if (warp % kGroupWarps == kGatherThreads / 32) {
      load_weights<T, R>(args, maps);
    } else if (blockIdx.x % kClusterBlocks == 0) {
      schedule<Epilogue::kBackward>(args, shared);
    }
  } else {
    take_registers<kConsumerRegisters>();
    for_each_job(shared, group, kConsumers, [&](const Job& job, unsigned iteration) {
      Epilogue epilogue(args, job);
      typename Shared<T, R>::Sums sums;
      epilogue.start(sums);
      multiply_job<T, R>(args, iteration, sums);
      epilogue.finish(sums);
    });
  }
  // The other block may still signal to this one.
  sync_cluster();
}

/// With an odd count of units, the last pair reads the row of zeros that pads the weight.
template <typename T, typename R, typename Epilogue>
bool describe_weights(CUtensorMap& map, const LayerArgs& args, const Source& source,
                      const Window& window, int gate) {
  const auto size = [](int count) { return static_cast<cuuint64_t>(count); };
  const auto bytes_to = [&](int own_gate, int unit) {
    return size(Epilogue::weight_row(own_gate, unit, args)) * size(source.weight_bytes);
  };
  constexpr bool kPairs = R::kUnits == 2;
  const cuuint64_t start = bytes_to(gate, 0);
  return describe_array<T, 4>(
      map, static_cast<const char*>(source.weight) + start,
      {size(window.features), size(window.taps), size(kPairs ? (args.units + 1) / 2 : args.units),
       kPairs ? 2 : R::kGates},
      {size(window.features) * sizeof(T), bytes_to(gate, R::kUnits) - start,
       (kPairs ? bytes_to(gate, 1) : bytes_to(1, 0)) - start},
      {kLineBytes / sizeof(T), 1, kPairs ? kWarpRows / 2 : kUnitsPerLoad, R::kUnits});
}

template <typename T, typename R, typename Epilogue>
cudaError_t launch_instance(const LayerArgs& args, cudaStream_t stream) {
  WeightMaps<R> maps{};
  for (int direction = 0; direction < args.tiling.directions; ++direction) {
    for (int source = 0; source < kSources && args.windows[source].taps > 0; ++source) {
      for (int gate = 0; gate < std::ssize(maps.of[0][0]); ++gate) {
        if (!describe_weights<T, R, Epilogue>(maps.of[direction][source][gate], args,
                                              args.directions[direction].sources[source],
                                              args.windows[source], gate)) {
          return cudaErrorInvalidValue;
        }
      }
    }
  }
  const int clusters = std::clamp(args.multiprocessors / kClusterBlocks, 1, args.tiling.tickets());
  return launch_overlapping(fused_layer<T, R, Epilogue>, clusters * kClusterBlocks, kBlockThreads,
                            sizeof(Shared<T, R>), stream, args, maps);
}

/// Returns `launch.template operator()<T, R, HasResets>()` for the layer's element and rule.
template <typename Launch>
cudaError_t with_instance(const LayerArgs& args, const Rule& rule, Element element,
                          const Launch& launch) {
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling && sizeof(T) <= 4) {
        result = args.sequences.resets.data != nullptr ? launch.template operator()<T, R, true>()
                                                       : launch.template operator()<T, R, false>();
      }
    });
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::sm90
