// A small stack's forward: each stage multiplies, and pools its sums in registers.
#include "kernels/cuda/stack/segment.cuh"

namespace torchqrnn::kernels::cuda::stack {
namespace {

template <typename T, typename R>
__device__ __forceinline__ void add_sources(const Segment<T, R>& segment, Sums (&sums)[2]) {
  const Place<T, R>& place = segment.place;
#pragma unroll 1
  for (int source = 0; source <= place.stage; ++source) {
    const Source sizes = place.args.source(place.level, source);
#pragma unroll 1
    for (int lag = 0; lag < sizes.taps; ++lag) {
      const T* weights[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const T* row = place.weights(source, r / 2, r % 2);
        weights[r] = row != nullptr ? row + lag * sizes.padded_features : row;
      }
      add_gates(sums, weights,
                segment.token.template tap<T>(place.level, place.layer(), source, lag),
                sizes.padded_features);
    }
  }
}

template <typename T, typename R, typename Cell>
__device__ __forceinline__ void pool(const Segment<T, R>& segment, Cell& carry) {
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const Cell biases[] = {place.bias(0), place.bias(1)};
  Cell cells[kSteps] = {};
  segment.add_first_cells(cells);
  Sums sums[2] = {};
  add_sources(segment, sums);

  Cell raw[2][kSteps];
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    raw[i % 2][i / 2] = biases[i % 2] + Cell{sums[i % 2].at(i / 2, 0), sums[i % 2].at(i / 2, 1)};
  }
  if (place.layer().gates != nullptr) {
    segment.store_gates(raw, place.layer().gates, args.levels[place.level].gate_pitch);
  }
  const Constants<float> constants = place.constants(biases[1]);
  const unsigned starts = segment.opens | segment.resets;
  typename Place<T, R>::Activated steps[kSteps];
  Cell decay = unity<Cell>();
  Cell gain{};
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    steps[s] = segment.activate({raw[0][s], raw[1][s]}, s, constants);
    decay = steps[s].decay(decay);
    gain = steps[s].advance(either(segment.has(starts, s), cells[s], gain));
  }

  Cell cell = segment.scan(decay, gain, /*backward=*/false, carry);
  if (float* checkpoint = segment.checkpoint(); checkpoint != nullptr) {
    store_cell(checkpoint, either(segment.has(starts, 0), cells[0], cell), true);
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    cell = cells[s] = steps[s].advance(either(segment.has(starts, s), cells[s], cell));
  }
  segment.for_each(segment.closes, [&](int s, int sequence, bool is_empty) {
    const Cell last = segment.get(cells, s);
    place.store_last(sequence, last, is_empty ? Cell{} : last);
  });
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    cells[s] = either(segment.has(segment.steps, s), cells[s], Cell{});
  }

  const Level& next = place.next();
  if (place.stage == 0) {
    segment.store(cells, static_cast<T*>(place.layer().cells) + place.unit, args.padded_cells, 1);
    segment.pad(place.layer().cells, args.padded_cells, place.own().units, args.padded_cells);
  } else if (place.direction == 0) {
    segment.pad(next.input, next.padded_features, next.features, next.padded_features);
  }
  if (place.is_shown()) {
    segment.drop([&](int s, int u) -> float& { return cells[s].of[u]; });
    segment.store(cells, static_cast<T*>(next.input) + place.output_column(), next.padded_features,
                  1);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    small_forward(const __grid_constant__ Args args) {
  const auto run = [](const auto& segment, auto& carry) { pool(segment, carry); };
#pragma unroll 1
  for (int level = 0; level < args.depth; ++level) {
    if (level > 0) {
      wait_for_all_blocks();
    }
    for_each_segment<T, TurningPooling, false>(args, level, 0, run);
    wait_for_all_blocks();
    for_each_segment<T, GatedPooling, false>(args, level, 1, run);
  }
}

}  // namespace

bool has_small_kernels(int major, int minor) {
  return std::ranges::any_of(std::initializer_list<int>{__CUDA_ARCH_LIST__}, [&](int built) {
    return built >= 800 && built <= 100 * major + 10 * minor;
  });
}

cudaError_t launch_forward(const Args& args, Element element, cudaStream_t stream) {
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      result = launch_together(small_forward<T>, std::max(scan_jobs(args, 0), scan_jobs(args, 1)),
                               kResidentBlocks * args.multiprocessors, stream, args);
    }
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::stack
