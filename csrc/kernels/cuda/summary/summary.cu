// A thread summarises a chunk of one cell as an affine map. A second kernel chains the maps.
#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/summary/summary.h"
#include "kernels/step.h"

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kSummaryThreads = 256;
constexpr int kStepsInFlight = 8;

/// What one step of a cell reads. The compiler drops the loads that a pass does not use.
template <typename T, typename R>
struct Loaded {
  T raw[R::kGates][R::kUnits];
  T output_grad[R::kUnits];
  bool is_open;
  bool is_reset;
};

template <typename T, typename R, bool Backward, typename Cell = typename Step<R, Math<T>>::Cell>
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_chunks(const __grid_constant__ ScanArgs args, Cell* maps) {
  using Value = Accumulator<T>;
  const std::int64_t cells = args.channels() / R::kUnits;
  const std::int64_t index = std::int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x;
  if (index >= cells) {
    return;
  }
  const std::int64_t b = index * R::kUnits / (args.units + args.spare);
  const std::int64_t h = index * R::kUnits - b * (args.units + args.spare);
  const bool is_whole = R::kUnits == 1 || h + 1 < args.units;
  const Constants<Value> constants = args.constants<R, T, Value>(h);
  const Span span = args.row_span(b);
  const std::int64_t steps = ceil_div(args.steps, gridDim.y);
  const std::int64_t begin = max(span.begin, blockIdx.y * steps);
  const std::int64_t end = min(span.end, (blockIdx.y + 1) * steps);

  Cell decay = unity<Cell>();
  Cell gain{};
  bool is_cut = false;
  const auto take = [&](const Loaded<T, R>& loaded, Cell last_output_grad) {
    Cell raw[R::kGates];
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      raw[g] = load_cell<Cell>(loaded.raw[g], is_whole);
    }
    const auto step =
        Step<R, Math<T>>::activate(raw, loaded.is_open ? static_cast<Value>(args.gate_scale) : 0,
                                   static_cast<Value>(args.forget_sign), constants);
    decay = Backward ? step.decay_back(decay) : step.decay(decay);
    is_cut = is_cut || loaded.is_reset;
    if constexpr (Backward) {
      const Cell grad = load_cell<Cell>(loaded.output_grad, is_whole) + last_output_grad;
      gain = is_cut ? gain : multiply_add<Math<T>>(decay, step.gate_output(grad), gain);
    } else {
      gain = step.advance(loaded.is_reset ? Cell{} : gain);
    }
  };
  const auto load = [&](std::int64_t t, bool is_plain) {
    Loaded<T, R> loaded;
#pragma unroll
    for (int u = 0; u < R::kUnits; ++u) {
      const std::int64_t unit = is_whole ? h + u : h;
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        loaded.raw[g][u] = *args.gates[0].at<T>(t, b, gate_row<R>(g, unit, args.units));
      }
      loaded.output_grad[u] = *args.output.at<T>(t, b, unit);
    }
    loaded.is_open = is_plain || args.mask.data == nullptr ||
                     *args.mask.at<std::uint8_t>(t, b, h / R::kUnits) != 0;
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
        take(loaded[s], Cell{});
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
         adds ? load_cell<Cell>(static_cast<const T*>(args.last_output) + b * args.units + h,
                                is_whole)
              : Cell{});
  }

  const std::int64_t place = 1 + (Backward ? gridDim.y - 1 - blockIdx.y : blockIdx.y);
  Cell* map = maps + 2 * place * cells + index;
  // A real decay of −0 would pass for the mark of a cut.
  const Cell plain =
      by_unit<Cell>([&](int u) { return R::kTurns ? part(decay, u) : fabs(part(decay, u)); });
  map[0] = is_cut ? Affine<Cell, true>::forgetting() : plain;
  map[cells] = gain;
}

template <typename Value, int Units, typename Cell>
__global__ void chain_chunks(const __grid_constant__ ScanArgs args, Cell* __restrict__ maps,
                             int chunks) {
  using Map = Affine<Cell, true>;
  const std::int64_t cells = args.channels() / Units;
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= cells) {
    return;
  }
  const std::int64_t b = index * Units / (args.units + args.spare);
  const std::int64_t state = index * Units - b * args.spare;
  const auto* entering = static_cast<const Value*>(args.carry_in);
  Cell decay = unity<Cell>();
  Cell value = entering != nullptr
                   ? load_cell<Cell>(entering + state, state + 1 < (b + 1) * args.units)
                   : Cell{};
#pragma unroll 16
  for (int chunk = 1; chunk <= chunks; ++chunk) {
    const Cell* map = maps + 2 * chunk * cells + index;
    value = Map::apply(map[0], map[cells], value);
    decay = Map::chain(decay, map[0]);
  }
  maps[index] = Map::forgets(decay) ? Cell{} : decay;
  maps[cells + index] = value;
}

}  // namespace

void launch_summary(const ScanArgs& args, const Rule& rule, Element element, bool backward,
                    void* maps, int chunks, cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(ceil_div(args.channels() / rule.cell_units, kSummaryThreads));
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (R::kPooling) {
        auto* cells = static_cast<typename Step<R, Math<T>>::Cell*>(maps);
        const auto kernel = backward ? summarize_chunks<T, R, true> : summarize_chunks<T, R, false>;
        kernel<<<dim3(blocks, chunks), kSummaryThreads, 0, stream>>>(args, cells);
        chain_chunks<Accumulator<T>, R::kUnits>
            <<<blocks, kSummaryThreads, 0, stream>>>(args, cells, chunks);
      }
    });
  });
}

}  // namespace torchqrnn::kernels::cuda
