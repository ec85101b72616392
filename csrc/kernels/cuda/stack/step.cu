// One step of a few sequences: a warp for each cell of each sequence.
#include "kernels/cuda/stack/layer.cuh"

namespace torchqrnn::kernels::cuda::stack {
namespace {

constexpr int kWarps = kThreads / kWarp;

/// Adds a lane's share of a source's dot products.
template <typename T, typename R, int Rows>
__device__ __forceinline__ void add_dot_products(const Place<T, R>& place, int source,
                                                 std::int64_t b, Accumulator<T> (&sums)[Rows]) {
  using Value = Accumulator<T>;
  const Args& args = place.args;
  const Source sizes = args.source(place.level, source);
  const void* steps = source == 0 ? args.levels[place.level].input : place.layer().cells;
  const void* history = place.layer().histories[source];
  const T* weights[Rows];
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    weights[r] = place.weights(source, r / R::kUnits, place.is_whole() ? r % R::kUnits : 0);
  }
  for (int lag = 0; lag < (history != nullptr ? sizes.taps : 1); ++lag) {
    const std::int64_t row = lag == 0 ? b : (sizes.taps - 1 - lag) * args.sequence_count + b;
    const T* tap = static_cast<const T*>(lag == 0 ? steps : history) + row * sizes.features;
#pragma unroll 8
    for (int i = threadIdx.x % kWarp; i < sizes.features; i += kWarp) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        sums[r] = fma(Value(weights[r][lag * sizes.features + i]), Value(tap[i]), sums[r]);
      }
    }
  }
}

template <typename T, typename R, typename Cell>
__device__ __forceinline__ void store_output(const Place<T, R>& place, int b, Cell output) {
  const Args& args = place.args;
  const Level& next = place.next();
  if (place.stage + 1 < args.stage_count) {
    store_cell(static_cast<T*>(place.layer().cells) + b * args.padded_cells + place.unit, output,
               place.is_whole());
  }
  if (place.is_shown()) {
    const int index = b * next.features + place.output_column();
    for (int u = 0; u < R::kUnits && place.exists(u) && next.dropout_mask != nullptr; ++u) {
      part(output, u) *= next.dropout_mask[index + u] != 0 ? args.dropout_scale : 0;
    }
    store_cell(static_cast<T*>(next.input) + index, output, place.is_whole());
  }
}

template <typename T, typename R>
__device__ __forceinline__ void step_cell(const Place<T, R>& place, int b) {
  using Value = Accumulator<T>;
  using Cell = typename Place<T, R>::Cell;
  const Cell before = place.template load_state<Value>(place.stage_args().first_cells, b);
  constexpr int kRows = R::kGates * R::kUnits;
  // Each of the first lanes reads one term of one bias.
  const int lane = threadIdx.x % kWarp;
  const Reading<T> term = place.bias(lane / kRows % 2, lane % kRows / R::kUnits, lane % R::kUnits);
  Value sums[kRows] = {};
#pragma unroll 1
  for (int source = 0; source <= place.stage; ++source) {
    add_dot_products(place, source, b, sums);
  }
  Cell raw[R::kGates];
  Value bias = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sums[r] += __shfl_xor_sync(~0U, sums[r], distance);
    }
    bias = __shfl_sync(~0U, term.value(), r) + __shfl_sync(~0U, term.value(), kRows + r);
    part(raw[r / R::kUnits], r % R::kUnits) = place.exists(r % R::kUnits) ? sums[r] + bias : 0;
  }
  if (lane == 0) {
    // A turn's is the last row, and it was not rounded.
    const auto gates = Place<T, R>::Activated::activate(
        raw, place.args.gate_scale, place.args.forget_sign, place.template constants<Value>(bias));
    const Cell cell = gates.advance(before);
    place.store_last(b, cell, gates.gate_output(cell));
    store_output(place, b, gates.gate_output(cell));
  }
}

/// Runs one of a stage's `gridDim.x` even shares. A cell takes about as long as drawing a job does,
/// so a job is a whole share.
template <typename T, typename... Listed>
__device__ __forceinline__ void step_stage(const Args& args, int level, int stage, int share,
                                           RuleList<Listed...> /*rules*/) {
  const auto run_if_chosen = [&]<typename R>(R /*rule*/) {
    if constexpr (R::kPooling) {
      constexpr int kNumber = Rules::of<R>().number;
      const int cells = parts(args.stages[stage].units, R::kUnits);
      const int sequences = args.sequence_count;
      const int jobs = args.stages[stage].rule == kNumber ? args.directions * sequences * cells : 0;
      for (int job = share * kWarps + threadIdx.x / kWarp; job < jobs; job += gridDim.x * kWarps) {
        const int cell = job / sequences;
        step_cell(Place<T, R>{args, level, cell / cells, stage, cell % cells * R::kUnits},
                  job % sequences);
      }
    }
  };
  (run_if_chosen(Listed{}), ...);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    step(const __grid_constant__ Args args) {
  JobQueue queue(args);
  for (int index = 0; index < args.depth * args.stage_count; ++index) {
    queue.run(gridDim.x, [&](int share) {
      step_stage<T>(args, index / args.stage_count, index % args.stage_count, share, Rules{});
    });
    queue.barrier();
  }
}

}  // namespace

cudaError_t launch_step(const Args& args, Element element, cudaStream_t stream) {
  int cells = 0;
  for (const Stage& stage : args.stages) {
    cells = std::max(cells, Rules::all()[stage.rule].cells(stage.units));
  }
  const int shares =
      std::min(parts(args.directions * args.sequence_count * cells, kWarps), args.blocks);
  cudaError_t result = cudaSuccess;
  with_element(element, [&]<typename T>() {
    result = launch_jobs(step<T>, args.depth * args.stage_count * shares, shares, 0, stream, args);
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::stack
