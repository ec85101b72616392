// The kernel, which puts the loaders and the main loop together, and the sum of its splits.
#include "kernels/cuda/common/mixed.cuh"
#include "kernels/cuda/sm90/driver.cuh"
#include "kernels/cuda/sm90/wgrad/loaders.cuh"
#include "kernels/cuda/sm90/wgrad/main_loop.cuh"

namespace torchqrnn::kernels::cuda::sm90::wgrad {
namespace {

/// The warp groups after the consumers.
constexpr int kLoader = kConsumers;
constexpr int kTransposer = kLoader + 1;

template <typename T>
constexpr int kThreads = ((sizeof(T) == 4 ? kTransposer : kLoader) + 1) * kGroupThreads;

/// Four warp groups start with 128 registers for each thread, which is too few for a consumer.
constexpr int kConsumerRegisters = 192;
constexpr int kHelperRegisters = 2 * 128 - kConsumerRegisters;

struct GateGradMaps {
  CUtensorMap of[kMaxDirections * kSources];
};

/// Writes the tile without any padding: to the gradient itself, or to its split's partial sums.
template <typename T>
__device__ __forceinline__ void store_rows(const WeightGradArgs& args, const Tile<T>& tile) {
  constexpr int kStride = kConsumerThreads / kTileFeatures;
  constexpr int kRowsAtOnce = 8;
  const WeightGrad& grad = tile.grad();
  const Mixed target =
      args.splits == 1
          ? grad.target
          : Mixed{args.partial_sums + blockIdx.y * args.weights + grad.first_weight, 1};
  const int feature = threadIdx.x % kTileFeatures;
  const auto column = tile.column(feature);
  const int offset = column.tap * grad.window.features + column.feature;
  const int pitch = grad.window.taps * grad.window.features;
  const int gates = column.exists ? grad.gates : 0;
  const int gap_begin = grad.gap_begin;
  const int gap_end = grad.gap_end;
#pragma unroll 1
  for (int first = threadIdx.x / kTileFeatures; first < kTileGates;
       first += kRowsAtOnce * kStride) {
    float sums[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      sums[i] = TileMemory<T>::get().sums[first + i * kStride][feature];
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int gate = tile.first_gate + first + i * kStride;
      const std::int64_t row = gate < gap_begin ? gate : gate - (gap_end - gap_begin);
      if (gate < gates && (gate < gap_begin || gate >= gap_end)) {
        write<T>(target, row * pitch + offset, sums[i]);
      }
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 1)
    weight_grads(const __grid_constant__ WeightGradArgs args,
                 const __grid_constant__ GateGradMaps maps) {
  using Memory = TileMemory<T>;
  Memory& shared = Memory::get();
  if (threadIdx.x < kBuffers) {
    ptx::mbarrier_init(&shared.filled[threadIdx.x], kGroupThreads + 1);
    ptx::mbarrier_init(&shared.transposed[threadIdx.x], kGroupThreads);
    ptx::mbarrier_init(&shared.emptied[threadIdx.x], kConsumers * kGroupWarps);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  const Tile<T> tile(args);
  const int first = blockIdx.y * args.split_slabs;
  const int count =
      min(args.split_slabs, (args.tokens + Memory::kTokens - 1) / Memory::kTokens - first);
  __syncthreads();
  cudaGridDependencySynchronize();
  if (const int group = uniform(threadIdx.x / kGroupThreads); group >= kConsumers) {
    if constexpr (sizeof(T) == 4) {
      give_registers<kHelperRegisters>();
    }
    if (group == kLoader) {
      load_slabs(args, tile, maps.of[tile.weight], first, count);
    } else if constexpr (sizeof(T) == 4) {
      transpose_slabs(count);
    }
  } else {
    if constexpr (sizeof(T) == 4) {
      take_registers<kConsumerRegisters>();
    }
    TileSums<T> sums = {};
    hold(sums);
    multiply_slabs<T>(count, sums);
    sync_named<kConsumerThreads>(kStagingBarrier);
    put_sums<T>(sums);
    sync_named<kConsumerThreads>(kStagingBarrier);
    store_rows(args, tile);
  }
}

/// A thread for each weight.
template <typename T>
__global__ void add_splits(const __grid_constant__ WeightGradArgs args) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kMaxThreads + threadIdx.x;
  if (index >= args.weights) {
    return;
  }
  int which = args.count - 1;
  while (index < args.of[which].first_weight) {
    --which;
  }
  cudaGridDependencySynchronize();
  float sum = 0;
#pragma unroll 16
  for (int split = 0; split < args.splits; ++split) {
    sum += args.partial_sums[split * args.weights + index];
  }
  write<T>(args.of[which].target, index - args.of[which].first_weight, sum);
}

template <typename T>
cudaError_t launch_for(const WeightGradArgs& args, cudaStream_t stream) {
  using Memory = TileMemory<T>;
  GateGradMaps maps{};
  for (int i = 0; i < args.count; ++i) {
    const WeightGrad& grad = args.of[i];
    const auto size = [](int count) { return static_cast<cuuint64_t>(count); };
    if (!describe_array<T, 2>(maps.of[i], grad.gate_grads, {size(grad.gates), size(args.tokens)},
                              {size(grad.gate_bytes)}, {Memory::kLineElements, Memory::kTokens})) {
      return cudaErrorInvalidValue;
    }
  }
  const cudaError_t result = launch_overlapping(weight_grads<T>, dim3(args.tiles, args.splits),
                                                kThreads<T>, sizeof(Memory), stream, args, maps);
  return result != cudaSuccess || args.splits == 1
             ? result
             : launch_overlapping(add_splits<T>, ceil_div(args.weights, kMaxThreads), kMaxThreads,
                                  0, stream, args);
}

}  // namespace

cudaError_t launch(const WeightGradArgs& args, Element element, cudaStream_t stream) {
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      result = launch_for<T>(args, stream);
    }
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::sm90::wgrad
