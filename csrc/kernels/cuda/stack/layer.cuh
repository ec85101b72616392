// What the stack's kernels share: a layer's arrays, and the launch.
#pragma once

#include "kernels/cuda/common/mixed.cuh"
#include "kernels/cuda/stack/job_queue.cuh"

namespace torchqrnn::kernels::cuda::stack {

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
  __device__ __forceinline__ const Stage& stage_args() const { return args.stages[stage]; }
  __device__ __forceinline__ bool exists(int u = 0) const { return unit + u < stage_args().units; }
  __device__ __forceinline__ bool is_whole() const { return exists(R::kUnits - 1); }

  /// Among the stage's.
  __device__ __forceinline__ int row_of(int gate, int u) const {
    return gate_row<R>(gate, unit + u, stage_args().units);
  }

  __device__ __forceinline__ Reading<T> bias(int term, int gate, int u) const {
    return {layer().biases[term], stage * R::kGates * args.stages[0].units + row_of(gate, u),
            exists(u)};
  }

  template <typename Held = T>
  __device__ __forceinline__ Constants<Value> constants(Value turn_bias) const {
    return constants_of<R, Held>(static_cast<unsigned>(unit) / 2, stage_args().units, turn_bias);
  }

  /// The row of a source's weight.
  __device__ __forceinline__ const T* weights(int source, int gate, int u) const {
    const Source sizes = args.source(level, source);
    const int row = stage_args().first_gate - sizes.first_gate + row_of(gate, u);
    return static_cast<const T*>(layer().weights[source]) + row * sizes.depth();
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
    store_state<Value>(stage_args().leaving, sequence, cell);
    store_state<T>(stage_args().rounded_cells, sequence, cell);
    store_state<T>(stage_args().last_outputs, sequence, output);
  }

  __device__ __forceinline__ bool is_shown() const { return stage_args().output_column >= 0; }
  __device__ __forceinline__ const Level& next() const { return args.levels[level + 1]; }
  __device__ __forceinline__ int output_column() const {
    return direction * (next().features / args.directions) + stage_args().output_column + unit;
  }

 private:
  __device__ __forceinline__ int state(int sequence) const {
    return (layer_index() * args.sequence_count + sequence) * stage_args().units + unit;
  }
};

/// `jobs` are all that the kernel lists, and `widest_phase` the most of them that can run at once.
template <typename... Rest>
cudaError_t launch_jobs(void (*kernel)(Args, Rest...), int jobs, int widest_phase,
                        std::size_t shared_bytes, cudaStream_t stream, Args args,
                        const Rest&... rest) {
  if (shared_bytes > 0) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
  args.jobs = jobs;
  const cudaLaunchConfig_t config{dim3(std::min({jobs, widest_phase, args.blocks})), dim3(kThreads),
                                  shared_bytes, stream};
  return cudaLaunchKernelEx(&config, kernel, args, rest...);
}

}  // namespace torchqrnn::kernels::cuda::stack
