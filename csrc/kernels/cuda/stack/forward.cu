// A small stack's forward: each stage multiplies, and pools its sums while they are on chip.
#include "kernels/cuda/stack/segment.cuh"

namespace torchqrnn::kernels::cuda::stack {
namespace {

/// A pair's four gates are neighbouring columns of the GEMM, and Θ is the last. Returns its
/// bias.
template <typename T, typename R, typename Cell>
__device__ __forceinline__ float find_gates(const Segment<T, R>& segment, Cell (&raw)[2][kSteps]) {
  using Gates = BlockGemm<T, kTile, true, true>;
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const int column = Gates::Right::line();
  const Place<T, R> loaded{args, place.level, place.direction, place.stage,
                           place.unit - 2 * thread_pair() + column / 4 * 2};
  const int gate = column / 2 % 2;
  const Reading<T> term = loaded.bias(threadIdx.x % 2, gate, column % 2);
  const int input_slabs = args.source(place.level, 0).slabs(kSlabTerms<T>);
  int source = 0;
  int lag = -1;
  int left = 0;
  const T* tap = nullptr;
  const T* weights = nullptr;
  int first = 0;
  Gates gemm;
  gemm.add(input_slabs + place.stage * args.source(place.level, 1).slabs(kSlabTerms<T>),
           [&](auto tokens, auto rows) {
             if (left <= 0) {
               if (++lag == args.source(place.level, source).taps) {
                 source = 1;
                 lag = 0;
               }
               left = args.source(place.level, source).padded_features;
               tap = segment.token.template tap<T>(place.level, place.layer(), source, lag);
               weights = loaded.weights(source, gate, column % 2) + lag * left;
               first = 0;
             }
             tokens.fill(tap + first, tap != nullptr ? left : 0);
             rows.fill(weights + first, loaded.exists(column % 2) ? left : 0);
             first += kSlabTerms<T>;
             left -= kSlabTerms<T>;
           });
  auto& terms = exchange().biases;
  if (threadIdx.x % Gates::Right::kLineThreads < 2) {
    terms[threadIdx.x % 2][column] = term.value();
  }
  const float* sums = gemm.shared();
  using Four = Lanes<Cell, 2>;
  const Four both[] = {reinterpret_cast<const Four*>(terms[0])[thread_pair()],
                       reinterpret_cast<const Four*>(terms[1])[thread_pair()]};
  Cell biases[] = {both[0].of[0] + both[1].of[0], both[0].of[1] + both[1].of[1]};
  const float turn_bias = biases[1].of[1];
  // The portable backward may read these gates.
  biases[1].of[1] = R::kTurns ? rounded<T>(turn_bias) : turn_bias;
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const auto products = thread_result<Four>(sums, Gates::kPitch, s);
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      raw[g][s] = products.of[g] + biases[g];
    }
  }
  return turn_bias;
}

template <typename T, typename R>
__device__ __forceinline__ void pool(const Segment<T, R>& segment) {
  using Cell = typename Place<T, R>::Cell;
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  Cell cells[kSteps] = {};
  segment.add_first_cells(cells);
  Cell raw[2][kSteps];
  const Constants<float> constants = place.constants(find_gates(segment, raw));
  if (place.layer().gates != nullptr) {
    segment.store_gates(raw, place.layer().gates, args.levels[place.level].gate_pitch);
  }
  const auto entering = [&](int s, const Cell& cell) {
    return either(segment.is(kOpens | kReset, s), cells[s], cell);
  };
  typename Place<T, R>::Activated steps[kSteps];
  Cell decay = unity<Cell>();
  Cell gain{};
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    steps[s] = segment.activate({raw[0][s], raw[1][s]}, s, constants);
    decay = steps[s].decay(decay);
    gain = steps[s].advance(entering(s, gain));
  }
  segment.put_map(/*backward=*/false, decay, gain);

  Cell cell = segment.scan(/*backward=*/false);
  if (float* checkpoint = segment.checkpoint();
      checkpoint != nullptr && segment.since_checkpoint() == 0) {
    store_cell(checkpoint, entering(0, cell), true);
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    cell = cells[s] = steps[s].advance(entering(s, cell));
  }
  segment.for_each(kCloses, [&](int s, int sequence) {
    const Cell last = segment.get(cells, s);
    place.store_last(sequence, last, either(segment.is(kEmpty, s), Cell{}, last));
  });
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    cells[s] = either(segment.is(kStep, s), cells[s], Cell{});
  }

  const Level& next = place.next();
  if (place.stage == 0) {
    segment.store(cells, static_cast<T*>(place.layer().cells) + place.unit, args.padded_cells, 1);
    segment.pad(place.layer().cells, args.padded_cells, place.stage_args().units,
                args.padded_cells);
  } else if (place.direction == 0) {
    segment.pad(next.input, next.padded_features, next.features, next.padded_features);
  }
  if (place.is_shown()) {
    segment.drop(cells);
    segment.store(cells, static_cast<T*>(next.input) + place.output_column(), next.padded_features,
                  1);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    small_forward(const __grid_constant__ Args args) {
#if __CUDA_ARCH__ >= 800
  const auto run = [](const auto& segment) { pool(segment); };
  JobQueue queue(args);
  clear_lookback_slots(queue, args);
#pragma unroll 1
  for (int level = 0; level < args.depth; ++level) {
    for_each_segment<T, TurningPooling, false>(queue, args, level, 0, run);
    queue.barrier();
    for_each_segment<T, GatedPooling, false>(queue, args, level, 1, run);
    queue.barrier();
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t count_small_blocks(const cudaDeviceProp& card, int& blocks) {
  // Only the driver knows which code it takes: on a newer card, it may compile an older one's PTX.
  cudaFuncAttributes loaded{};
  const cudaError_t error = cudaFuncGetAttributes(&loaded, small_forward<float>);
  const int fitting = card.sharedMemPerMultiprocessor /
                      (kSharedBytes + loaded.sharedSizeBytes + card.reservedSharedMemPerBlock);
  blocks =
      loaded.ptxVersion >= 80 ? std::min(fitting, kResidentBlocks) * card.multiProcessorCount : 0;
  return error;
}

cudaError_t launch_forward(const Args& args, Element element, cudaStream_t stream) {
  const int jobs = args.clearing_jobs() + args.depth * args.scan_jobs_of_level();
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      result =
          launch_jobs(small_forward<T>, jobs, args.most_scan_jobs(), kSharedBytes, stream, args);
    }
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::stack
