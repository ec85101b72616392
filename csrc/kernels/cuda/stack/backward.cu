// A small stack's backward. Each stage multiplies for its cells' gradient, and scans that back.
// Beside a level's two stages, other warps find the gradients of the weights of the level above.
#include "kernels/cuda/stack/segment.cuh"
#include "kernels/cuda/stack/weight_grads.cuh"

namespace torchqrnn::kernels::cuda::stack {
namespace {

/// Adds what a layer's gates send to up to two features of one of its sources.
template <typename T>
__device__ __forceinline__ void add_readers(Sums& sums, const Args& args, const Grads& grads,
                                            int level, int direction, int source, int feature,
                                            int count, const Token& token, bool is_read) {
  const Layer& layer = args.layers[level * args.directions + direction];
  const Source sizes = args.source(level, source);
  const T* gates = gate_grads<T>(args, grads, level, direction) + sizes.first_gate;
  const T* weights = static_cast<const T*>(layer.weights[source]) + feature;
#pragma unroll 1
  for (int lag = 0; lag < sizes.taps; ++lag) {
    const std::int64_t row = is_read ? token.reader(layer, lag) : -1;
    add_grads(sums, weights + lag * sizes.padded_features, sizes.depth(), count,
              row >= 0 ? gates + row * args.padded_gate_rows : nullptr, sizes.gate_rows);
  }
}

/// The gradient that each step's cell gets from outside the scan.
template <typename T, typename R, typename Cell>
__device__ __forceinline__ void find_own_grads(const Segment<T, R>& segment, const Grads& grads,
                                               Cell (&own)[kSteps]) {
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const bool is_top = place.level + 1 == args.depth;
  Sums sums{};
  if (place.is_shown() && is_top && grads.output.data != nullptr) {
    Packed<T, 1> given[kSteps][2];
    segment.load(given, grads.output.at<T>(0, 0, place.output_column()), grads.output.step,
                 grads.output.unit);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      sums.at(i / 2, i % 2) = given[i / 2][i % 2][0];
    }
  }
  // The directions of the level above, and then the second stage.
  const int above = place.is_shown() && !is_top ? args.directions : 0;
#pragma unroll 1
  for (int reader = 0; reader < above + 1 - place.stage; ++reader) {
    const bool is_above = reader < above;
    add_readers<T>(sums, args, grads, place.level + (is_above ? 1 : 0),
                   is_above ? reader : place.direction, is_above ? 0 : 1,
                   is_above ? place.output_column() : place.unit, place.own().units - place.unit,
                   segment.token, segment.token.holds(segment.token.time));
    if (reader + 1 == above) {
      segment.drop([&](int s, int u) -> float& { return sums.at(s, u); });
    }
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    own[s] = {sums.at(s, 0), sums.at(s, 1)};
  }
  const Stage& stage = place.own();
  const bool has_state = stage.entering != nullptr || stage.last_outputs != nullptr;
  segment.for_each(has_state ? segment.closes : 0, [&](int s, int sequence, bool is_empty) {
    segment.add(
        own, s,
        place.template load_state<float>(stage.entering, sequence) +
            place.template load_state<T>(is_empty ? nullptr : stage.last_outputs, sequence));
  });
}

template <typename T, typename R, typename Cell>
__device__ __forceinline__ void unpool(const Segment<T, R>& segment, const Grads& grads,
                                       Cell& carry) {
  const Place<T, R>& place = segment.place;
  const Args& args = place.args;
  const float* checkpoint = segment.checkpoint();
  const auto first = Packed<float, 2>::load(checkpoint, checkpoint != nullptr);
  const Cell second_bias = R::kTurns ? place.bias(1) : Cell{};
  Packed<T, 1> kept[2][kSteps][2];
#pragma unroll
  for (int gate = 0; gate < 2; ++gate) {
    segment.load(
        kept[gate],
        static_cast<const T*>(place.layer().gates) + place.own().first_gate + place.row_of(gate, 0),
        args.levels[place.level].gate_pitch, place.row_of(gate, 1) - place.row_of(gate, 0));
  }
  Cell own[kSteps];
  find_own_grads(segment, grads, own);

  // A checkpoint serves two segments.
  const Constants<float> constants = place.constants(second_bias);
  const unsigned starts = segment.opens | segment.resets;
  typename Place<T, R>::Activated steps[kSteps];
  Cell before[kSteps] = {};
  segment.add_first_cells(before);
  Cell cell{first[0], first[1]};
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const auto raw = [&](int gate) { return Cell{kept[gate][s][0][0], kept[gate][s][1][0]}; };
    steps[s] = segment.activate({raw(0), raw(1)}, s, constants);
    cell = steps[s].advance(either(segment.has(starts, s), before[s], cell));
  }
  cell = by_unit<Cell>([&](int u) {
    const float handed = __shfl_up_sync(~0U, cell.of[u], 1);
    return quad_lane() % 2 == 0 ? first[u] : handed;
  });
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    before[s] = either(segment.has(starts, s), before[s], cell);
    cell = steps[s].advance(before[s]);
  }

  // A sequence's last step drops what comes from the next one.
  const auto total = [&](int s, const Cell& later) {
    return segment.has(segment.closes, s) ? own[s] : later + own[s];
  };
  const auto passed_back = [&](int s, const Cell& grad) {
    return segment.has(segment.resets, s) ? Cell{} : steps[s].decay_back(grad);
  };
  Cell decay = unity<Cell>();
  Cell gain{};
#pragma unroll
  for (int s = kSteps - 1; s >= 0; --s) {
    decay = steps[s].decay_back(decay);
    gain = passed_back(s, total(s, gain));
  }
  Cell grad = segment.scan(decay, gain, /*backward=*/true, carry);

  Cell gates[2][kSteps];
#pragma unroll
  for (int s = kSteps - 1; s >= 0; --s) {
    const auto slopes =
        steps[s].slopes({before[s], {}, static_cast<float>(args.inverse_gate_scale), -1});
    grad = total(s, grad);
    gates[0][s] = slopes.grad(0, grad);
    gates[1][s] = slopes.grad(1, grad);
    grad = own[s] = passed_back(s, grad);
  }
  segment.store_gates(gates, gate_grads<T>(args, grads, place.level, place.direction),
                      args.padded_gate_rows);
  segment.for_each(grads.wants_first_cells != 0 ? segment.opens : 0, [&](int s, int sequence,
                                                                         bool /*is_empty*/) {
    place.template store_state<float>(place.own().leaving, sequence, segment.get(own, s));
  });
}

TORCHQRNN_INLINE int first_cell_jobs(const Args& args, const Grads& grads) {
  return grads.wants_first_cells * args.directions * parts(args.stages[0].units, kColumnUnits) *
         parts(static_cast<int>(args.sequences.count()), kWarp);
}

/// The second stage's first step reads the first cell, as the step before its sequence.
template <typename T>
__device__ __forceinline__ void add_first_cell_grads(const Args& args, const Grads& grads,
                                                     int level, int job) {
  const int columns = parts(args.stages[0].units, kColumnUnits);
  const Place<T, TurningPooling> place{args, level, job / columns % args.directions, 0,
                                       job % columns * kColumnUnits + 2 * quad()};
  const int first = job / columns / args.directions * kWarp;
  Token token = Token::of(args, first + lane(), first + lane() < args.sequences.count());
  token.time = place.layer().reverse != 0 ? token.length : -1;
  Sums sums{};
  add_readers<T>(sums, args, grads, level, place.direction, 1, place.unit,
                 place.own().units - place.unit, token, true);
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const int sequence = first + quad_lane() * kSteps + s;
    void* all = sequence < args.sequences.count() ? place.own().leaving : nullptr;
    const Complex<float> tap{sums.at(s, 0), sums.at(s, 1)};
    place.template store_state<float>(all, sequence,
                                      place.template load_state<float>(all, sequence) + tap);
  }
}

TORCHQRNN_INLINE int input_jobs(const Args& args, const Grads& grads) {
  return grads.input.data == nullptr ? 0
                                     : parts(args.tiling.tokens, kWarp) *
                                           parts(args.levels[0].padded_features, kColumnUnits);
}

template <typename T>
__device__ __forceinline__ void store_input_grads(const Args& args, const Grads& grads, int job) {
  const int pitch = args.levels[0].padded_features;
  const int columns = parts(pitch, kColumnUnits);
  const int feature = job % columns * kColumnUnits + 2 * quad();
  const int index = job / columns * kWarp + lane();
  const Token token = Token::at(args, index, index < args.tiling.tokens, false);
  const int own_row = token.is_stored() ? token.row(token.time) : -1;
  Sums sums{};
#pragma unroll 1
  for (int direction = 0; direction < args.directions; ++direction) {
    add_readers<T>(sums, args, grads, 0, direction, 0, feature, pitch - feature, token,
                   token.holds(token.time));
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const std::int64_t row = __shfl_sync(~0U, own_row, quad_lane() * kSteps + s);
    if (row >= 0 && feature < pitch) {
      write<T>(grads.input, row * pitch + feature, sums.at(s, 0));
      write<T>(grads.input, row * pitch + feature + 1, sums.at(s, 1));
    }
  }
}

/// It has no tiles if nothing of the level's is wanted.
TORCHQRNN_INLINE WeightTiling wanted_weights(const Args& args, int level) {
  bool is_wanted = false;
  for (int direction = 0; level < args.depth && direction < args.directions; ++direction) {
    const Layer& layer = args.layers[level * args.directions + direction];
    is_wanted = is_wanted || layer.weight_grads[0].data != nullptr ||
                layer.weight_grads[1].data != nullptr || layer.bias_grads[0].data != nullptr;
  }
  return is_wanted ? args.weight_tiling(level) : WeightTiling{};
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    small_backward(const __grid_constant__ Args args, const __grid_constant__ Grads grads) {
  const auto run = [&](const auto& segment, auto& carry) { unpool(segment, grads, carry); };
#pragma unroll 1
  for (int level = args.depth - 1;; --level) {
    const bool scans = level >= grads.lowest;
    const WeightTiling above = wanted_weights(args, level + 1);
    if (scans) {
      for_each_segment<T, GatedPooling, true>(args, level, 1, run);
    }
    const int splits = above.tiles * above.splits;
    const int cells = level + 1 < args.depth ? first_cell_jobs(args, grads) : 0;
    for_each_warp_job(splits + cells + (scans ? 0 : input_jobs(args, grads)), [&](int job) {
      if (job < splits) {
        sum_split<T>(args, grads, level + 1, above, job);
      } else if (job < splits + cells) {
        add_first_cell_grads<T>(args, grads, level + 1, job - splits);
      } else {
        store_input_grads<T>(args, grads, job - splits - cells);
      }
    });
    wait_for_all_blocks();
    if (scans) {
      for_each_segment<T, TurningPooling, true>(args, level, 0, run);
    }
    for_each_warp_job(above.tiles * WeightTiling::kVectors,
                      [&](int job) { add_splits<T>(args, grads, level + 1, above, job); });
    if (!scans) {
      return;
    }
    wait_for_all_blocks();
  }
}

}  // namespace

cudaError_t launch_backward(const Args& args, const Grads& grads, Element element,
                            cudaStream_t stream) {
  const int scans = std::max(scan_jobs(args, 0), scan_jobs(args, 1));
  int blocks = scans;
  for (int level = grads.lowest; level < args.depth; ++level) {
    const WeightTiling weights = wanted_weights(args, level);
    const int warps = weights.tiles * std::max(weights.splits, +WeightTiling::kVectors) +
                      first_cell_jobs(args, grads);
    blocks =
        std::max(blocks, level > grads.lowest ? scans + parts(warps, kWarps)
                                              : parts(warps + input_jobs(args, grads), kWarps));
  }
  cudaError_t result = cudaErrorNotSupported;
  with_element(element, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      result = launch_together(small_backward<T>, blocks, kResidentBlocks * args.multiprocessors,
                               stream, args, grads);
    }
  });
  return result;
}

}  // namespace torchqrnn::kernels::cuda::stack
