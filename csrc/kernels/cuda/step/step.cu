#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/step/step.h"

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kWarps = 4;

/// Adds a lane's share of the source's products.
template <typename T, int Rows>
__device__ __forceinline__ void add_products(const StepArgs& args, const StepSource& source,
                                             const int (&rows)[Rows], std::int64_t b,
                                             Accumulator<T> (&raw)[Rows]) {
  using Value = Accumulator<T>;
  const std::int64_t depth = std::int64_t{source.window} * source.features;
  const int taps = source.history != nullptr ? source.window : min(source.window, 1);
  for (int lag = 0; lag < taps; ++lag) {
    const std::int64_t row = lag == 0 ? b : (source.window - 1 - lag) * args.batch + b;
    const T* tap =
        static_cast<const T*>(lag == 0 ? source.input : source.history) + row * source.features;
    const T* weights = static_cast<const T*>(source.weight) + lag * source.features;
#pragma unroll 8
    for (int i = threadIdx.x; i < source.features; i += kWarp) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        raw[r] = fma(Value(weights[rows[r] * depth + i]), Value(tap[i]), raw[r]);
      }
    }
  }
}

/// A warp for each cell of each sequence.
template <typename T, typename R>
__global__ void step(const __grid_constant__ StepArgs args) {
  using Value = Accumulator<T>;
  using Activated = Step<R, Math<T>>;
  using Cell = typename Activated::Cell;
  constexpr int kRows = R::kGates * R::kUnits;
  const int unit = (blockIdx.x * kWarps + threadIdx.y) * R::kUnits;
  const std::int64_t b = blockIdx.y;
  if (unit >= args.units) {
    return;
  }
  const bool is_whole = unit + R::kUnits <= args.units;
  int rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    rows[r] = gate_row<R>(r / R::kUnits, unit + (is_whole ? r % R::kUnits : 0), args.units);
  }
  Value sums[kRows] = {};
#pragma unroll 1
  for (const StepSource& source : args.sources) {
    add_products<T>(args, source, rows, b, sums);
  }
  Cell raw[R::kGates];
  Value bias = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sums[r] += __shfl_xor_sync(~0U, sums[r], distance);
    }
    const bool exists = is_whole || r % R::kUnits == 0;
    bias = exists && args.bias != nullptr ? Value(static_cast<const T*>(args.bias)[rows[r]]) : 0;
    part(raw[r / R::kUnits], r % R::kUnits) = exists ? sums[r] + bias : 0;
  }
  if (threadIdx.x == 0) {
    const std::int64_t state = b * args.units + unit;
    // A turn's is the last row.
    const auto gates = Activated::activate(raw, args.gate_scale, args.forget_sign,
                                           constants_of<R>(unit / 2, args.units, bias));
    const auto* first = static_cast<const Value*>(args.first_cell);
    const Cell cell =
        gates.advance(first != nullptr ? load_cell<Cell>(first + state, is_whole) : Cell{});
    const Cell output = gates.gate_output(cell);
    store_cell(static_cast<Value*>(args.last_cell) + state, cell, is_whole);
    store_cell(static_cast<T*>(args.last_output) + state, output, is_whole);
    store_cell(static_cast<T*>(args.output) + b * args.output_pitch + unit, output, is_whole);
  }
}

}  // namespace

void launch_step(const StepArgs& args, const Rule& rule, Element element, cudaStream_t stream) {
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling) {
        const dim3 blocks(ceil_div(args.units, kWarps * R::kUnits), args.batch);
        step<T, R><<<blocks, dim3(kWarp, kWarps), 0, stream>>>(args);
      }
    });
  });
}

}  // namespace torchqrnn::kernels::cuda
