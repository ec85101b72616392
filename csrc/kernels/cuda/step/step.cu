#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/step/step.h"

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kWarps = 4;

/// Adds a lane's share of the source's products.
template <typename T, int Gates>
__device__ __forceinline__ void add_products(const StepArgs& args, const StepSource& source,
                                             int unit, std::int64_t b,
                                             Accumulator<T> (&raw)[Gates]) {
  using Value = Accumulator<T>;
  const std::int64_t depth = std::int64_t{source.window} * source.features;
  const int taps = source.history != nullptr ? source.window : min(source.window, 1);
  for (int lag = 0; lag < taps; ++lag) {
    const std::int64_t row = lag == 0 ? b : (source.window - 1 - lag) * args.batch + b;
    const T* tap =
        static_cast<const T*>(lag == 0 ? source.input : source.history) + row * source.features;
    const T* weights = static_cast<const T*>(source.weight) + unit * depth + lag * source.features;
#pragma unroll 8
    for (int i = threadIdx.x; i < source.features; i += kWarp) {
#pragma unroll
      for (int g = 0; g < Gates; ++g) {
        raw[g] = fma(Value(weights[g * args.units * depth + i]), Value(tap[i]), raw[g]);
      }
    }
  }
}

/// A warp for each unit of each sequence.
template <typename T, typename R>
__global__ void step(const __grid_constant__ StepArgs args) {
  using Value = Accumulator<T>;
  const int unit = blockIdx.x * kWarps + threadIdx.y;
  const std::int64_t b = blockIdx.y;
  if (unit >= args.units) {
    return;
  }
  Value raw[R::kGates] = {};
#pragma unroll 1
  for (const StepSource& source : args.sources) {
    add_products<T>(args, source, unit, b, raw);
  }
#pragma unroll
  for (int g = 0; g < R::kGates; ++g) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      raw[g] += __shfl_xor_sync(~0U, raw[g], distance);
    }
    raw[g] +=
        args.bias != nullptr ? Value(static_cast<const T*>(args.bias)[g * args.units + unit]) : 0;
  }
  if (threadIdx.x == 0) {
    const std::int64_t state = b * args.units + unit;
    const auto gates = Step<R, Math<T>>::activate(raw, args.gate_scale, args.forget_sign);
    const Value cell = gates.advance(
        args.first_cell != nullptr ? static_cast<const Value*>(args.first_cell)[state] : 0);
    const T output(gates.gate_output(cell));
    static_cast<Value*>(args.last_cell)[state] = cell;
    static_cast<T*>(args.last_output)[state] = output;
    static_cast<T*>(args.output)[b * args.output_pitch + unit] = output;
  }
}

}  // namespace

void launch_step(const StepArgs& args, const Rule& rule, Element element, cudaStream_t stream) {
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling) {
        const dim3 blocks(ceil_div(args.units, kWarps), args.batch);
        step<T, R><<<blocks, dim3(kWarp, kWarps), 0, stream>>>(args);
      }
    });
  });
}

}  // namespace torchqrnn::kernels::cuda
