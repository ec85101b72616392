// A thread's share of a scan: four steps of one pair. A block has 16 such segments of 16 pairs.
#pragma once

#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/common/lookback_slot.cuh"
#include "kernels/cuda/stack/gemm.cuh"
#include "kernels/cuda/stack/layer.cuh"
#include "kernels/cuda/stack/token.cuh"

namespace torchqrnn::kernels::cuda::stack {

inline constexpr int kPairs = kColumnUnits / 2;
inline constexpr int kSegments = kThreads / kPairs;
inline constexpr int kSteps = kTile / kSegments;

__device__ __forceinline__ int thread_pair() {
  return threadIdx.x % kPairs;
}
__device__ __forceinline__ int thread_segment() {
  return threadIdx.x / kPairs;
}

/// The one among the block's whose line this thread helps to load.
__device__ __forceinline__ int thread_token() {
  return threadIdx.x / (kThreads / kTile);
}

/// The thread's columns of a GEMM's results, at a step of its segment.
template <typename Vector>
__device__ __forceinline__ Vector thread_result(const float* results, int pitch, int s) {
  return reinterpret_cast<const Vector*>(results +
                                         (thread_segment() * kSteps + s) * pitch)[thread_pair()];
}

/// A conditional expression would choose between addresses, and so move arrays out of registers.
template <typename Cell>
__device__ __forceinline__ Cell either(bool is_first, Cell first, Cell second) {
  return {is_first ? +first.of[0] : +second.of[0], is_first ? +first.of[1] : +second.of[1]};
}

/// What a token may be.
enum Flag : std::uint8_t {
  kStored = 1,
  kStep = 2,  ///< It is not padding.
  kOpens = 4,
  kCloses = 8,
  kReset = 16,
  kEmpty = 32,  ///< Its sequence is.
  kHeld = 64,   ///< By zoneout. Only a segment knows that.
};

/// What the threads tell each other.
struct alignas(16) Exchange {
  unsigned rows[kTile];
  int sequences[kTile];
  int checkpoints[kTile];
  std::uint8_t flags[kTile];
  float biases[2][kTile];
  float4 maps[2][kSegments][kPairs];
  float2 entering[kPairs];
};
static_assert(sizeof(Exchange) <= kExchangeBytes);

__device__ __forceinline__ Exchange& exchange() {
  return *reinterpret_cast<Exchange*>(ring() + kRingBytes);
}

template <typename T, typename R>
class Segment {
 public:
  using Cell = typename Place<T, R>::Cell;
  using Cells = Cell[kSteps];
  using Activated = typename Place<T, R>::Activated;

  const Place<T, R>& place;
  const Token token;  ///< See `thread_token`.

  /// `column` counts those of both directions.
  __device__ __forceinline__ Segment(const Place<T, R>& where, int tile, int column)
      : place(where),
        token(Token::at(where.args, tile * kTile + thread_token(), where.layer().reverse != 0)),
        tile_(tile),
        column_(column) {
    const int reverse = where.layer().reverse;
    const int step = reverse != 0 ? token.stored - 1 - token.time : token.time;
    unsigned flags = 0;
    int row = 0;
    if (token.stored > 0) {
      row = token.row(token.time);
      flags = kStored | (step == 0 ? kOpens : 0) | (step == token.stored - 1 ? kCloses : 0) |
              (token.length == 0 ? kEmpty : 0);
    }
    if (token.holds(token.time)) {
      flags |= token.is_cut(token.time + reverse) ? kStep | kReset : kStep;
    }
    Exchange& all = exchange();
    __syncthreads();
    if (threadIdx.x % (kThreads / kTile) == 0) {
      all.rows[thread_token()] = row;
      all.sequences[thread_token()] = token.sequence;
      all.checkpoints[thread_token()] = token.stored > 0 ? token.checkpoint : -1;
      all.flags[thread_token()] = flags;
    }
    __syncthreads();
    rows_ = *reinterpret_cast<const Lanes<unsigned, kSteps>*>(all.rows + first());
    flags_ = *reinterpret_cast<const unsigned*>(all.flags + first());
    if (const std::uint8_t* mask = where.layer().masks[where.stage]; mask != nullptr) {
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const bool moves = is_set(mask + where.unit / 2, parts(where.stage_args().units, 2), s, 0);
        flags_ |= moves ? 0 : kHeld << 8 * s;
      }
    }
  }

  /// Any of these.
  __device__ __forceinline__ bool is(unsigned flags, int s) const {
    return (flags_ & flags << 8 * s) != 0;
  }

  /// Calls `function(s, sequence)` for each step with a flag that few have.
  template <typename Function>
  __device__ __forceinline__ void for_each(Flag flag, const Function& function) const {
#pragma unroll 1
    for (unsigned bits = at_any_step(flag); bits != 0; bits &= bits - 1) {
      const int s = (__ffs(bits) - 1) / 8;
      function(s, exchange().sequences[first() + s]);
    }
  }

  static __device__ __forceinline__ Cell get(const Cells& cells, int step) {
    return either(step < 2, either(step == 0, cells[0], cells[1]),
                  either(step == 2, cells[2], cells[3]));
  }
  static __device__ __forceinline__ void add(Cells& cells, int step, const Cell& term) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      cells[s] = either(s == step, cells[s] + term, cells[s]);
    }
  }

  __device__ __forceinline__ Activated activate(const Cell (&raw)[2], int s,
                                                const Constants<float>& constants) const {
    const bool moves = is(kStep, s) && !is(kHeld, s);
    return Activated::activate(raw, moves ? static_cast<float>(place.args.gate_scale) : 0, -1,
                               constants);
  }

  /// Adds the cell with which a step starts, if it is the first of its sequence.
  __device__ __forceinline__ void add_first_cells(Cells& cells) const {
    if (const void* all = place.stage_args().first_cells; all != nullptr) {
      for_each(kOpens, [&](int s, int sequence) {
        add(cells, s, place.template load_state<float>(is(kReset, s) ? nullptr : all, sequence));
      });
    }
  }

  /// Two columns of a matrix, which lie `gap` apart. `first` is the first one's.
  __device__ __forceinline__ void load(Packed<T, 1> (&values)[kSteps][2], const T* first, int pitch,
                                       int gap) const {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      values[i / 2][i % 2] = Packed<T, 1>::load(first + i % 2 * gap + rows_.of[i / 2] * pitch,
                                                is(kStep, i / 2) && place.exists(i % 2));
    }
  }

  __device__ __forceinline__ void store(const Cells& cells, T* first, int pitch, int gap) const {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      Packed<T, 1>::round({cells[i / 2].of[i % 2]})
          .store(first + i % 2 * gap + rows_.of[i / 2] * pitch,
                 is(kStored, i / 2) && place.exists(i % 2));
    }
  }

  /// Clears the padding of a matrix's rows. One column of units does that.
  __device__ __forceinline__ void pad(void* matrix, int pitch, int begin, int end) const {
    if (const int column = begin + place.unit / 2; column < end) {
      for_each(kStored, [&](int s, int /*sequence*/) {
        static_cast<T*>(matrix)[exchange().rows[first() + s] * pitch + column] = T(0.0F);
      });
    }
  }

  /// Of a layer's gates, or their gradients.
  __device__ __forceinline__ void store_gates(const Cells (&gates)[2], void* matrix,
                                              int pitch) const {
    const Args& args = place.args;
#pragma unroll
    for (int gate = 0; gate < 2; ++gate) {
      store(gates[gate],
            static_cast<T*>(matrix) + place.stage_args().first_gate + place.row_of(gate, 0), pitch,
            place.row_of(gate, 1) - place.row_of(gate, 0));
    }
    pad(matrix, pitch, place.stage_args().first_gate + 2 * place.stage_args().units,
        place.stage == 0 ? args.stages[1].first_gate : args.padded_gate_rows);
  }

  /// The output on its way to the next level, or its gradient on the way back.
  __device__ __forceinline__ void drop(Cells& cells) const {
    if (const Level& next = place.next(); next.dropout_mask != nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const bool is_kept =
            is_set(next.dropout_mask + place.output_column() + i % 2, next.features, i / 2, i % 2);
        cells[i / 2].of[i % 2] *= is_kept ? static_cast<float>(place.args.dropout_scale) : 0;
      }
    }
  }

  /// The segments since the last checkpoint.
  static __device__ __forceinline__ int since_checkpoint() {
    return thread_segment() % (kCheckpointSteps / kSteps);
  }

  /// That checkpoint, or null.
  __device__ __forceinline__ float* checkpoint() const {
    const int index = exchange().checkpoints[first() - since_checkpoint() * kSteps];
    float* all = place.layer().checkpoints[place.stage];
    return index >= 0 && all != nullptr && place.exists()
               ? all + index * 2 * parts(place.stage_args().units, 2) + place.unit
               : nullptr;
  }

  /// Says what the segment does to a cell, or to the gradient that comes back.
  __device__ __forceinline__ void put_map(bool backward, Cell decay, const Cell& gain) const {
    decay =
        either(at_any_step(kReset | (backward ? kCloses : kOpens)) != 0, Map::forgetting(), decay);
    exchange().maps[backward ? 1 : 0][thread_segment()][thread_pair()] = {decay.of[0], decay.of[1],
                                                                          gain.of[0], gain.of[1]};
  }

  static __device__ __forceinline__ Cell apply_map(bool backward, int segment, const Cell& value) {
    const float4 map = exchange().maps[backward ? 1 : 0][segment][thread_pair()];
    return Map::apply({map.x, map.y}, {map.z, map.w}, value);
  }

  /// Returns the value that enters the segment.
  __device__ __forceinline__ Cell scan(bool backward) const {
    Exchange& all = exchange();
    __syncthreads();
    if (thread_segment() == 0) {
      // Each segment's map gives way to that of all the segments before it.
      Cell decay = unity<Cell>();
      Cell gain{};
#pragma unroll
      for (int turn = 0; turn < kSegments; ++turn) {
        float4& map =
            all.maps[backward ? 1 : 0][backward ? kSegments - 1 - turn : turn][thread_pair()];
        const float4 earlier = map;
        map = {decay.of[0], decay.of[1], gain.of[0], gain.of[1]};
        gain = Map::apply({earlier.x, earlier.y}, {earlier.z, earlier.w}, gain);
        decay = Map::chain(decay, {earlier.x, earlier.y});
      }
      const Cell entering = propagate_carry(decay, gain, backward);
      all.entering[thread_pair()] = {entering.of[0], entering.of[1]};
    }
    __syncthreads();
    const float2 entering = all.entering[thread_pair()];
    return apply_map(backward, thread_segment(), {entering.x, entering.y});
  }

 private:
  using Map = Affine<Cell, true>;
  static_assert(kSteps == 4);

  static __device__ __forceinline__ int first() { return thread_segment() * kSteps; }

  /// Passes a value through the tile's map to the next tile, and returns that value. Whoever reads
  /// a look-back slot empties it for the next stage.
  __device__ __forceinline__ Cell propagate_carry(const Cell& decay, const Cell& gain,
                                                  bool backward) const {
    const Args& args = place.args;
    const auto slot = [&](int tile) {
      return args.lookback != nullptr && args.tiling.is_linked(tile)
                 ? reinterpret_cast<LookbackSlot<Cell>*>(args.lookback) +
                       ((tile * args.columns(place.stage) + column_) * kPairs + thread_pair())
                 : nullptr;
    };
    LookbackSlot<Cell>* const in = slot(backward ? tile_ + 1 : tile_);
    LookbackSlot<Cell>* const out = slot(backward ? tile_ : tile_ + 1);
    if (out != nullptr && Map::forgets(decay)) {
      out->post(gain);
    }
    Cell value{};
    if (in != nullptr) {
      while (!in->read(value)) {
      }
      *in = {LookbackSlot<float>::kEmpty, LookbackSlot<float>::kEmpty};
    }
    if (out != nullptr && !Map::forgets(decay)) {
      out->post(Map::apply(decay, gain, value));
    }
    return value;
  }

  __device__ __forceinline__ unsigned at_any_step(unsigned flags) const {
    return flags_ & flags * 0x01010101;
  }

  /// In the column of a mask that belongs to unit `u`.
  __device__ __forceinline__ bool is_set(const std::uint8_t* column, int pitch, int s,
                                         int u) const {
    return load_or_zero<1>(column + rows_.of[s] * pitch, is(kStep, s) && place.exists(u)) != 0;
  }

  const int tile_;
  const int column_;
  Lanes<unsigned, kSteps> rows_;
  unsigned flags_;  ///< A byte for each step.
};

__device__ __forceinline__ void clear_lookback_slots(JobQueue& queue, const Args& args) {
  queue.run(args.clearing_jobs(), [&](int job) {
    const int end = min((job + 1) * kClearedWords, args.lookback_words());
    for (int word = job * kClearedWords + threadIdx.x; word < end; word += kThreads) {
      args.lookback[word] = LookbackSlot<float>::kEmpty;
    }
  });
  queue.barrier();
}

/// Lists a stage's scans in the queue, and calls `function(segment)` for this thread's segments.
/// The tiles are in the order of the scan, so a job waits only for the look-back slots of earlier
/// ones.
template <typename T, typename R, bool Backward, typename Function>
__device__ __forceinline__ void for_each_segment(JobQueue& queue, const Args& args, int level,
                                                 int stage, const Function& function) {
  const unsigned columns = args.columns(stage);
  const int tiles = args.tiling.tiles();
  queue.run_early(tiles * columns, [&](unsigned job) {
    const int position = job / columns;
    const int column = job % columns;
    const Place<T, R> place{args, level, column & args.directions - 1, stage,
                            (column >> args.directions - 1) * kColumnUnits + 2 * thread_pair()};
    const Segment<T, R> segment(place, Backward ? tiles - 1 - position : position, column);
    queue.wait_for_earlier_phases();
    function(segment);
  });
}

}  // namespace torchqrnn::kernels::cuda::stack
