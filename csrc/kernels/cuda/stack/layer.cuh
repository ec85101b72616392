// What the stack's kernels share: a layer's arrays, and the launch.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/stack/launch.h"

namespace torchqrnn::kernels::cuda::stack {

template <typename T>
__device__ __forceinline__ Accumulator<T> read(const Mixed& array, int index) {
  using Value = Accumulator<T>;
  if (array.data == nullptr) {
    return 0;
  }
  return sizeof(T) == 2 && array.is_float != 0 ? static_cast<const float*>(array.data)[index]
                                               : Value(static_cast<const T*>(array.data)[index]);
}

template <typename T>
__device__ __forceinline__ void write(const Mixed& array, std::int64_t index, float value) {
  if (sizeof(T) == 2 && array.is_float != 0) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<T*>(array.data)[index] = T(value);
  }
}

/// One cell of one stage of a layer. Its units need not exist.
template <typename T, typename R>
class Place {
 public:
  using Value = Accumulator<T>;
  using Activated = Step<R, Math<T>>;
  using Cell = typename Activated::Cell;

  const Args& args;
  const int level;
  const int direction;
  const int stage;
  const int unit;

  __device__ __forceinline__ int layer_index() const { return level * args.directions + direction; }
  __device__ __forceinline__ const Layer& layer() const { return args.layers[layer_index()]; }
  __device__ __forceinline__ const Stage& own() const { return args.stages[stage]; }
  __device__ __forceinline__ bool exists(int u = 0) const { return unit + u < own().units; }
  __device__ __forceinline__ bool is_whole() const { return exists(R::kUnits - 1); }

  /// Among the stage's.
  __device__ __forceinline__ int row_of(int gate, int u) const {
    return gate_row<R>(gate, unit + u, own().units);
  }

  __device__ __forceinline__ Cell bias(int gate) const {
    return by_unit<Cell>([&](int u) {
      const int row = stage * R::kGates * args.stages[0].units + row_of(gate, u);
      return exists(u) ? read<T>(layer().biases[0], row) + read<T>(layer().biases[1], row) : 0;
    });
  }

  __device__ __forceinline__ Constants<Value> constants(const Cell& second_bias) const {
    return constants_of<R>(unit / 2, own().units, part(second_bias, R::kUnits - 1));
  }

  /// The row of a source's weight, or null.
  __device__ __forceinline__ const T* weights(int source, int gate, int u) const {
    const Source sizes = args.source(level, source);
    const std::int64_t row = own().first_gate - sizes.first_gate + row_of(gate, u);
    return exists(u) ? static_cast<const T*>(layer().weights[source]) + row * sizes.depth()
                     : nullptr;
  }

  /// A missing array holds zeros.
  template <typename Stored>
  __device__ __forceinline__ Cell load_state(const void* all, int sequence) const {
    return all != nullptr && exists()
               ? load_cell<Cell>(static_cast<const Stored*>(all) + state(sequence), is_whole())
               : Cell{};
  }

  template <typename Stored>
  __device__ __forceinline__ void store_state(void* all, int sequence, const Cell& cell) const {
    if (all != nullptr && exists()) {
      store_cell(static_cast<Stored*>(all) + state(sequence), cell, is_whole());
    }
  }

  __device__ __forceinline__ void store_last(int sequence, const Cell& cell,
                                             const Cell& output) const {
    store_state<Value>(own().leaving, sequence, cell);
    store_state<T>(own().rounded_cells, sequence, cell);
    store_state<T>(own().last_outputs, sequence, output);
  }

  __device__ __forceinline__ bool is_shown() const { return own().output_column >= 0; }
  __device__ __forceinline__ const Level& next() const { return args.levels[level + 1]; }
  __device__ __forceinline__ int output_column() const {
    return direction * (next().features / args.directions) + own().output_column + unit;
  }

 private:
  __device__ __forceinline__ std::int64_t state(int sequence) const {
    return (layer_index() * args.sequences.count() + sequence) * own().units + unit;
  }
};

/// Calls `function(job)` with whole warps. They start at the end of the grid, where the jobs of
/// whole blocks do not.
template <typename Function>
__device__ __forceinline__ void for_each_warp_job(int jobs, const Function& function) {
  const int first = (gridDim.x - 1 - blockIdx.x) * kWarps + threadIdx.x / kWarp;
#pragma unroll 1
  for (int job = first; job < jobs; job += gridDim.x * kWarps) {
    function(job);
  }
}

/// What any block wrote before this, all can read after it.
__device__ __forceinline__ void wait_for_all_blocks() {
  cooperative_groups::this_grid().sync();
}

template <typename... Arguments>
cudaError_t launch_together(void (*kernel)(Arguments...), int blocks, int most_blocks,
                            cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute together{cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  const cudaLaunchConfig_t config{
      dim3(std::min(blocks, most_blocks)), dim3(kThreads), 0, stream, &together, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace torchqrnn::kernels::cuda::stack
