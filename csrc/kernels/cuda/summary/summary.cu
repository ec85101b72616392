// A thread summarises a chunk of one channel as an affine map. A second kernel chains the maps.
#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/summary/summary.h"
#include "kernels/step.h"

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kSummaryThreads = 256;
constexpr int kStepsInFlight = 8;

/// What one step of a channel reads. The compiler drops the loads that a pass does not use.
template <typename T, typename R>
struct Loaded {
  using Value = Accumulator<T>;

  T raw[R::kGates];
  T output_grad;
  bool is_open;
  bool is_reset;

  __device__ __forceinline__ Step<R, Math<T>> activate(const ScanArgs& args) const {
    Value gates[R::kGates];
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      gates[g] = static_cast<Value>(raw[g]);
    }
    return Step<R, Math<T>>::activate(gates, is_open ? static_cast<Value>(args.gate_scale) : 0,
                                      static_cast<Value>(args.forget_sign));
  }
};

template <typename T, typename R, bool Backward>
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_chunks(const __grid_constant__ ScanArgs args, Accumulator<T>* maps) {
  using Value = Accumulator<T>;
  const std::int64_t channel = std::int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x;
  if (channel >= args.channels()) {
    return;
  }
  const std::int64_t b = channel / args.units;
  const std::int64_t h = channel - b * args.units;
  const Span span = args.row_span(b);
  const std::int64_t steps = ceil_div(args.steps, gridDim.y);
  const std::int64_t begin = max(span.begin, blockIdx.y * steps);
  const std::int64_t end = min(span.end, (blockIdx.y + 1) * steps);

  Value decay = 1;
  Value gain = 0;
  bool is_cut = false;
  const auto take = [&](const Loaded<T, R>& loaded, Value last_output_grad) {
    const auto step = loaded.activate(args);
    decay = step.decay(decay);
    is_cut = is_cut || loaded.is_reset;
    if constexpr (Backward) {
      const Value grad = static_cast<Value>(loaded.output_grad) + last_output_grad;
      gain = is_cut ? gain : fma(decay, step.gate_output(grad), gain);
    } else {
      gain = step.advance(loaded.is_reset ? 0 : gain);
    }
  };
  const auto load = [&](std::int64_t t, bool is_plain) {
    Loaded<T, R> loaded;
    const std::int64_t offset = args.gates[0].offset(t, b, h);
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      loaded.raw[g] = static_cast<const T*>(args.gates[g].data)[offset];
    }
    loaded.output_grad = *args.output.at<T>(t, b, h);
    loaded.is_open =
        is_plain || args.mask.data == nullptr || *args.mask.at<std::uint8_t>(t, b, h) != 0;
    loaded.is_reset = !is_plain && args.is_reset(span, t, b);
    return loaded;
  };

  std::int64_t t = begin;
  // The last step is left to the second loop, which adds the gradient of the last output.
  const auto take_most = [&](bool is_plain) {
    for (; t + kStepsInFlight <= min(end, span.end - 1); t += kStepsInFlight) {
      Loaded<T, R> loaded[kStepsInFlight];
#pragma unroll
      for (int s = 0; s < kStepsInFlight; ++s) {
        loaded[s] = load(t + s, is_plain);
      }
#pragma unroll
      for (int s = 0; s < kStepsInFlight; ++s) {
        take(loaded[s], 0);
      }
    }
  };
  if (args.mask.data == nullptr && args.resets.data == nullptr) {
    take_most(true);
  } else {
    take_most(false);
  }
  for (; t < end; ++t) {
    const bool adds = Backward && t == span.end - 1 && args.last_output != nullptr;
    take(load(t, false),
         adds ? static_cast<Value>(static_cast<const T*>(args.last_output)[channel]) : 0);
  }

  const std::int64_t place = 1 + (Backward ? gridDim.y - 1 - blockIdx.y : blockIdx.y);
  Value* map = maps + 2 * place * args.channels() + channel;
  map[0] = is_cut ? Affine<Value, true>::forgetting() : fabs(decay);
  map[args.channels()] = gain;
}

template <typename Value>
__global__ void chain_chunks(const Value* entering, Value* __restrict__ maps, int chunks,
                             std::int64_t channels) {
  using Map = Affine<Value, true>;
  const std::int64_t channel = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (channel >= channels) {
    return;
  }
  Value decay = 1;
  Value value = entering != nullptr ? entering[channel] : 0;
#pragma unroll 16
  for (int chunk = 1; chunk <= chunks; ++chunk) {
    const Value* map = maps + 2 * chunk * channels + channel;
    value = Map::apply(map[0], map[channels], value);
    decay = Map::chain(decay, map[0]);
  }
  maps[channel] = decay;
  maps[channels + channel] = value;
}

}  // namespace

void launch_summary(const ScanArgs& args, const Rule& rule, Element element, bool backward,
                    void* maps, int chunks, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(args.channels(), kSummaryThreads));
  with_element(element, [&]<typename T>() {
    auto* cells = static_cast<Accumulator<T>*>(maps);
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling) {
        const auto kernel = backward ? summarize_chunks<T, R, true> : summarize_chunks<T, R, false>;
        kernel<<<dim3(blocks, chunks), kSummaryThreads, 0, stream>>>(args, cells);
      }
    });
    chain_chunks<<<blocks, kSummaryThreads, 0, stream>>>(
        static_cast<const Accumulator<T>*>(args.carry_in), cells, chunks, args.channels());
  });
}

}  // namespace torchqrnn::kernels::cuda
