// A small stack's backward. Each stage multiplies for its cells' gradient, and scans that back.
// Beside a level's two stages, other blocks find the gradients of the weights of the level above.
#include "kernels/cuda/stack/segment.cuh"
#include "kernels/cuda/stack/weight_grads.cuh"

namespace torchqrnn::kernels::cuda::stack {
namespace {

/// Some directions of a level, and a column of features of one of their sources.
struct Readers {
  int level;
  int first_direction;
  int directions;
  int source;
  int feature;
};

/// Adds to a thread's four steps of two features what the readers' gates send back. The token is
/// the thread's `thread_token`.
template <typename T, typename Cell>
__device__ __forceinline__ void add_readers(Cell (&sums)[kSteps], const Args& args,
                                            const Grads& grads, const Readers& readers,
                                            const Token& token, bool is_read) {
  using Back = BlockGemm<T, kColumnUnits, true, false>;
  const Source sizes = args.source(readers.level, readers.source);
  const int line = Back::Right::line();
  int direction = readers.first_direction;
  int lag = -1;
  int first = sizes.gate_rows;
  const T* gates = nullptr;
  const T* weights = nullptr;
  const auto load = [&](auto tokens, auto rows) {
    if (first >= sizes.gate_rows) {
      if (++lag == sizes.taps) {
        ++direction;
        lag = 0;
      }
      const Layer& layer = args.layers[readers.level * args.directions + direction];
      const int row = is_read ? token.reader(layer, lag) : -1;
      gates = row < 0 ? nullptr
                      : gate_grads<T>(args, grads, readers.level, direction) + sizes.first_gate +
                            row * args.padded_gate_rows;
      weights = static_cast<const T*>(layer.weights[readers.source]) + line * sizes.depth() +
                lag * sizes.padded_features + readers.feature;
      first = 0;
    }
    tokens.fill(gates + first, gates != nullptr ? sizes.gate_rows - first : 0);
    const int count = first + line < sizes.gate_rows ? sizes.padded_features - readers.feature : 0;
    if (readers.feature % kChunk<T> == 0) {
      rows.fill(weights + first * sizes.depth(), count);
    } else {
      rows.fill_unaligned(weights + first * sizes.depth(), count);
    }
    first += kSlabTerms<T>;
  };
  Back gemm;
  gemm.add(readers.directions * sizes.taps * parts(sizes.gate_rows, kSlabTerms<T>), load);
  const float* results = gemm.shared();
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const auto products = thread_result<float2>(results, Back::kPitch, s);
    sums[s] = sums[s] + Cell{products.x, products.y};
  }
}

/// The gradient that each step's cell gets from outside the scan.
template <typename T, typename R, typename Cell>
__device__ __forceinline__ void find_output_grads(const Segment<T, R>& segment, const Grads& grads,
                                                  Cell (&output_grads)[kSteps]) {
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const bool is_top = place.level + 1 == args.depth;
  if (place.is_shown() && is_top && grads.output.data != nullptr) {
    Packed<T, 1> given[kSteps][2];
    segment.load(given, grads.output.at<T>(0, 0, place.output_column()), grads.output.step,
                 grads.output.unit);
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      output_grads[s] = {given[s][0][0], given[s][1][0]};
    }
  }
  // The level above, and then the second stage.
#pragma unroll 1
  for (int source = place.is_shown() && !is_top ? 0 : 1; source < 2 - place.stage; ++source) {
    const int feature = (source == 0 ? place.output_column() : place.unit) - 2 * thread_pair();
    add_readers<T>(output_grads, args, grads,
                   {place.level + 1 - source, source * place.direction,
                    source == 0 ? args.directions : 1, source, feature},
                   segment.token, segment.token.holds(segment.token.time));
    if (source == 0) {
      segment.drop(output_grads);
    }
  }
  const Stage& stage = place.stage_args();
  if (stage.entering != nullptr || stage.last_outputs != nullptr) {
    segment.for_each(kCloses, [&](int s, int sequence) {
      const void* outputs = segment.is(kEmpty, s) ? nullptr : stage.last_outputs;
      segment.add(output_grads, s,
                  place.template load_state<float>(stage.entering, sequence) +
                      place.template load_state<T>(outputs, sequence));
    });
  }
  // A missing unit's column belongs to another.
#pragma unroll
  for (Cell& grad : output_grads) {
    grad.of[1] = place.is_whole() ? grad.of[1] : 0;
  }
}

template <typename T, typename R>
__device__ __forceinline__ void unpool(const Segment<T, R>& segment, const Grads& grads) {
  using Cell = typename Place<T, R>::Cell;
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const float* checkpoint = segment.checkpoint();
  const auto first = Packed<float, 2>::load(checkpoint, checkpoint != nullptr);
  const Reading<T> turn_bias[] = {place.bias(0, 1, 1), place.bias(1, 1, 1)};
  Packed<T, 1> kept[2][kSteps][2];
#pragma unroll
  for (int gate = 0; gate < 2; ++gate) {
    const int row = place.row_of(gate, 0);
    segment.load(kept[gate],
                 static_cast<const T*>(place.layer().gates) + place.stage_args().first_gate + row,
                 args.levels[place.level].gate_pitch, place.row_of(gate, 1) - row);
  }
  Cell output_grads[kSteps] = {};
  find_output_grads(segment, grads, output_grads);
  Cell before[kSteps] = {};
  segment.add_first_cells(before);

  const auto entering = [&](int s, const Cell& cell) {
    return either(segment.is(kOpens | kReset, s), before[s], cell);
  };
  const Constants<float> constants = place.constants(turn_bias[0].value() + turn_bias[1].value());
  typename Place<T, R>::Activated steps[kSteps];
  Cell decay = unity<Cell>();
  Cell gain{};
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const auto raw = [&](int gate) { return Cell{kept[gate][s][0][0], kept[gate][s][1][0]}; };
    steps[s] = segment.activate({raw(0), raw(1)}, s, constants);
    decay = steps[s].decay(decay);
    gain = steps[s].advance(entering(s, gain));
  }
  segment.put_map(/*backward=*/false, decay, gain);

  // A sequence's last step drops what comes from the next one.
  const auto total = [&](int s, const Cell& later) {
    return either(segment.is(kCloses, s), output_grads[s], later + output_grads[s]);
  };
  const auto passed_back = [&](int s, const Cell& grad) {
    return either(segment.is(kReset, s), Cell{}, steps[s].decay_back(grad));
  };
  gain = {};
#pragma unroll
  for (int s = kSteps - 1; s >= 0; --s) {
    gain = passed_back(s, total(s, gain));
  }
  segment.put_map(/*backward=*/true, conjugate<Math<T>>(decay), gain);
  Cell grad = segment.scan(/*backward=*/true);

  Cell cell{first[0], first[1]};
  for (int back = segment.since_checkpoint(); back > 0; --back) {
    cell = segment.apply_map(/*backward=*/false, thread_segment() - back, cell);
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    before[s] = entering(s, cell);
    cell = steps[s].advance(before[s]);
  }
  Cell gates[2][kSteps];
#pragma unroll
  for (int s = kSteps - 1; s >= 0; --s) {
    const auto slopes =
        steps[s].slopes({before[s], {}, static_cast<float>(args.inverse_gate_scale), -1});
    grad = total(s, grad);
    gates[0][s] = slopes.grad(0, grad);
    gates[1][s] = slopes.grad(1, grad);
    grad = output_grads[s] = passed_back(s, grad);
  }
  segment.store_gates(gates, gate_grads<T>(args, grads, place.level, place.direction),
                      args.padded_gate_rows);
  if (grads.wants_first_cells != 0) {
    segment.for_each(kOpens, [&](int s, int sequence) {
      place.template store_state<float>(place.stage_args().leaving, sequence,
                                        segment.get(output_grads, s));
    });
  }
}

TORCHQRNN_INLINE int first_cell_jobs(const Args& args, const Grads& grads) {
  return grads.wants_first_cells * args.columns(0) * parts(args.sequence_count, kTile);
}

/// The second stage's first step reads the first cell, as the step before its sequence.
template <typename T>
__device__ __forceinline__ void add_first_cell_grads(const Args& args, const Grads& grads,
                                                     int level, int job) {
  const int columns = parts(args.stages[0].units, kColumnUnits);
  const int unit = job % columns * kColumnUnits;
  const Place<T, TurningPooling> place{args, level, job / columns % args.directions, 0,
                                       unit + 2 * thread_pair()};
  const int first = job / columns / args.directions * kTile;
  Token token =
      Token::of(args, first + thread_token(), first + thread_token() < args.sequence_count);
  token.time = place.layer().reverse != 0 ? token.length : -1;
  Complex<float> sums[kSteps] = {};
  add_readers<T>(sums, args, grads, {level, place.direction, 1, 1, unit}, token, true);
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const int sequence = first + thread_segment() * kSteps + s;
    void* all = sequence < args.sequence_count ? place.stage_args().leaving : nullptr;
    place.template store_state<float>(all, sequence,
                                      place.template load_state<float>(all, sequence) + sums[s]);
  }
}

TORCHQRNN_INLINE int input_jobs(const Args& args, const Grads& grads) {
  return grads.input.data == nullptr
             ? 0
             : args.tiling.tiles() * parts(args.levels[0].padded_features, kColumnUnits);
}

template <typename T>
__device__ __forceinline__ void store_input_grads(const Args& args, const Grads& grads,
                                                  unsigned job) {
  const int pitch = args.levels[0].padded_features;
  const unsigned columns = parts(pitch, kColumnUnits);
  const int first = job % columns * kColumnUnits;
  const int index = job / columns * kTile + thread_token();
  const Token token = Token::at(args, index, false);
  const int token_row = token.stored > 0 ? token.row(token.time) : -1;
  Pair<float, false> sums[kSteps] = {};
  add_readers<T>(sums, args, grads, {0, 0, args.directions, 0, first}, token,
                 token.holds(token.time));
  const int feature = first + 2 * thread_pair();
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    // The threads of a segment are those that hold its tokens.
    const int row = __shfl_sync(~0U, token_row, s * kThreads / kTile, kPairs);
    if (row >= 0 && feature < pitch) {
      write<T>(grads.input, row * pitch + feature, sums[s].of[0]);
      write<T>(grads.input, row * pitch + feature + 1, sums[s].of[1]);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    small_backward(const __grid_constant__ Args args, const __grid_constant__ Grads grads) {
#if __CUDA_ARCH__ >= 800
  const auto run = [&](const auto& segment) { unpool(segment, grads); };
  JobQueue queue(args);
  clear_lookback_slots(queue, args);
#pragma unroll 1
  for (int level = args.depth - 1;; --level) {
    const bool scans = level >= grads.lowest;
    const WeightTiling& above = grads.weights[level + 1];
    if (scans) {
      for_each_segment<T, GatedPooling, true>(queue, args, level, 1, run);
    }
    queue.run(above.tiles * above.splits,
              [&](int job) { sum_split<T>(args, grads, level + 1, above, job); });
    queue.run(level + 1 < args.depth ? first_cell_jobs(args, grads) : 0,
              [&](int job) { add_first_cell_grads<T>(args, grads, level + 1, job); });
    queue.barrier();
    if (scans) {
      for_each_segment<T, TurningPooling, true>(queue, args, level, 0, run);
    } else {
      queue.run(input_jobs(args, grads), [&](int job) { store_input_grads<T>(args, grads, job); });
    }
    queue.run(adding_jobs(above),
              [&](int job) { add_splits<T>(args, grads, level + 1, above, job); });
    if (!scans) {
      break;
    }
    queue.barrier();
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t launch_backward(const Args& args, const Grads& grads, Element element,
                            cudaStream_t stream) {
  // This counts what `small_backward` lists.
  int jobs = args.clearing_jobs() + input_jobs(args, grads);
  int others = 0;
  for (int level = grads.lowest; level < args.depth; ++level) {
    const WeightTiling& weights = grads.weights[level];
    const int beside_scans = weights.tiles * weights.splits + first_cell_jobs(args, grads);
    jobs += args.scan_jobs_of_level() + beside_scans + adding_jobs(weights);
    others = std::max({others, beside_scans, adding_jobs(weights)});
  }
  const int widest_phase = others + std::max(args.most_scan_jobs(), input_jobs(args, grads));
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      result =
          launch_jobs(small_backward<T>, jobs, widest_phase, kSharedBytes, stream, args, grads);
    }
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::stack
