// A thread's share of a scan: eight steps of one pair. A block scans 16 such segments at a time.
#pragma once

#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/stack/layer.cuh"
#include "kernels/cuda/stack/products.cuh"
#include "kernels/cuda/stack/token.cuh"

namespace torchqrnn::kernels::cuda::stack {

inline constexpr int kSegments = kThreads / kSteps;

/// A conditional expression would choose between addresses, and so move arrays out of registers.
template <typename Cell>
__device__ __forceinline__ Cell either(bool is_first, Cell first, Cell second) {
  return {is_first ? +first.of[0] : +second.of[0], is_first ? +first.of[1] : +second.of[1]};
}

/// Of the block's tokens.
struct alignas(16) Table {
  int rows[kThreads];
  int sequences[kThreads];  ///< The complement, if it is empty.
};

__device__ __forceinline__ Table& table() {
  __shared__ Table own;
  return own;
}

template <typename T, typename R>
class Segment {
 public:
  using Cell = typename Place<T, R>::Cell;
  using Cells = Cell[kSteps];
  using Activated = typename Place<T, R>::Activated;
  using Map = Affine<Cell, true>;

  const Place<T, R>& place;
  const Token token;  ///< The lane's own, which is none of the segment's.
  const int token_row;

  // A bit for each step.
  unsigned stored;
  unsigned steps;  ///< Those that are not padding.
  unsigned opens;
  unsigned closes;
  unsigned resets;

  /// The group's tokens are [begin, end), and the block's start at `first`.
  __device__ __forceinline__ Segment(const Place<T, R>& own, int first, int begin, int end)
      : place(own),
        token(Token::at(own.args, first + threadIdx.x,
                        first + threadIdx.x >= begin && first + threadIdx.x < end,
                        own.layer().reverse != 0)),
        token_row(token.is_stored() ? token.row(token.time) : -1) {
    const int reverse = own.layer().reverse;
    const int step = reverse != 0 ? token.stored - 1 - token.time : token.time;
    __syncwarp();
    table().rows[threadIdx.x] = token_row;
    table().sequences[threadIdx.x] = token.length > 0 ? token.sequence : ~token.sequence;
    __syncwarp();
    stored = bits(token.is_stored());
    steps = bits(token.holds(token.time));
    opens = bits(step == 0) & stored;
    closes = bits(step == token.stored - 1) & stored;
    resets = bits(token.is_cut(token.time + reverse)) & steps;
    moves_ = steps;
    if (const std::uint8_t* mask = own.layer().masks[own.stage]; mask != nullptr) {
      moves_ = flags(mask + own.unit / 2, parts(own.own().units, 2), 0);
    }
  }

  static __device__ __forceinline__ bool has(unsigned bits, int s) { return (bits & 1U << s) != 0; }

  __device__ __forceinline__ int row(int s) const { return table().rows[first() + s]; }

  /// Calls `function(s, sequence, is_empty)` for each of these steps, which are few.
  template <typename Function>
  __device__ __forceinline__ void for_each(unsigned bits, const Function& function) const {
#pragma unroll 1
    for (; bits != 0; bits &= bits - 1) {
      const int s = __ffs(bits) - 1;
      const int sequence = table().sequences[first() + s];
      function(s, sequence < 0 ? ~sequence : sequence, sequence < 0);
    }
  }

  static __device__ __forceinline__ Cell get(const Cells& cells, int step) {
    Cell cell = cells[0];
#pragma unroll
    for (int s = 1; s < kSteps; ++s) {
      cell = either(s == step, cells[s], cell);
    }
    return cell;
  }
  static __device__ __forceinline__ void add(Cells& cells, int step, const Cell& term) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      cells[s] = either(s == step, cells[s] + term, cells[s]);
    }
  }

  __device__ __forceinline__ Activated activate(const Cell (&raw)[2], int s,
                                                const Constants<float>& constants) const {
    const auto scale = static_cast<float>(place.args.gate_scale);
    return Activated::activate(raw, has(moves_, s) ? scale : 0, -1, constants);
  }

  /// Adds the cell with which a step starts, if it is the first of its sequence.
  __device__ __forceinline__ void add_first_cells(Cells& cells) const {
    const void* all = place.own().first_cells;
    for_each(all != nullptr ? opens & ~resets : 0, [&](int s, int sequence, bool /*is_empty*/) {
      add(cells, s, place.template load_state<float>(all, sequence));
    });
  }

  /// Two columns of a matrix, which lie `gap` apart. `first` is the first one's.
  __device__ __forceinline__ void load(Packed<T, 1> (&values)[kSteps][2], const T* first, int pitch,
                                       int gap) const {
    const unsigned own[] = {place.exists(0) ? steps : 0, place.exists(1) ? steps : 0};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      values[i / 2][i % 2] =
          Packed<T, 1>::load(first + i % 2 * gap + row(i / 2) * pitch, has(own[i % 2], i / 2));
    }
  }

  __device__ __forceinline__ void store(const Cells& cells, T* first, int pitch, int gap) const {
    const unsigned own[] = {place.exists(0) ? stored : 0, place.exists(1) ? stored : 0};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      Packed<T, 1>::round({cells[i / 2].of[i % 2]})
          .store(first + i % 2 * gap + row(i / 2) * pitch, has(own[i % 2], i / 2));
    }
  }

  /// Of a layer's gates, or their gradients.
  __device__ __forceinline__ void store_gates(const Cells (&gates)[2], void* matrix,
                                              int pitch) const {
    const Args& args = place.args;
#pragma unroll
    for (int gate = 0; gate < 2; ++gate) {
      store(gates[gate], static_cast<T*>(matrix) + place.own().first_gate + place.row_of(gate, 0),
            pitch, place.row_of(gate, 1) - place.row_of(gate, 0));
    }
    pad(matrix, pitch, place.own().first_gate + 2 * place.own().units,
        place.stage == 0 ? args.stages[1].first_gate : args.padded_gate_rows);
  }

  /// The output on its way to the next level, or its gradient on the way back.
  template <typename At>
  __device__ __forceinline__ void drop(const At& value_at) const {
    const Level& next = place.next();
#pragma unroll
    for (int u = 0; u < 2 && next.dropout_mask != nullptr; ++u) {
      const unsigned kept = flags(next.dropout_mask + place.output_column() + u, next.features, u);
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        value_at(s, u) *= has(kept, s) ? static_cast<float>(place.args.dropout_scale) : 0;
      }
    }
  }

  /// Null unless one enters this segment.
  __device__ __forceinline__ float* checkpoint() const {
    const std::int64_t index = __shfl_sync(~0U, token.checkpoint, quad_lane() * kSteps);
    float* all = place.layer().checkpoints[place.stage];
    const bool is_there =
        has(stored, 0) && quad_lane() % 2 == 0 && all != nullptr && place.exists();
    return is_there ? all + index * 2 * parts(place.own().units, 2) + place.unit : nullptr;
  }

  /// Gives the block the segment's map, and returns the value that enters it. `carry` passes all.
  __device__ __forceinline__ Cell scan(Cell decay, Cell gain, bool backward, Cell& carry) const {
    __shared__ Lanes<Cell, 2> maps[kSegments][kColumnUnits / 2];
    const int in_time = threadIdx.x / kWarp * 4 + quad_lane();
    const int own = backward ? kSegments - 1 - in_time : in_time;
    __syncthreads();
    maps[own][quad()] = {(resets | (backward ? closes : opens)) != 0 ? Map::forgetting() : decay,
                         gain};
    __syncthreads();
    Cell value{};
#pragma unroll
    for (int other = 0; other < kSegments; ++other) {
      const Lanes<Cell, 2> map = maps[other][quad()];
      value = either(other == own, carry, value);
      carry = Map::apply(map.of[0], map.of[1], carry);
    }
    return value;
  }

  /// Clears the padding of the lane's own row of a matrix. One column of units does that.
  __device__ __forceinline__ void pad(void* matrix, int pitch, int begin, int end) const {
    if (token_row >= 0 && place.unit < kColumnUnits) {
#pragma unroll 1
      for (int column = begin; column < end; ++column) {
        static_cast<T*>(matrix)[token_row * pitch + column] = T(0.0F);
      }
    }
  }

 private:
  static __device__ __forceinline__ int first() {
    return threadIdx.x / kWarp * kWarp + quad_lane() * kSteps;
  }

  static __device__ __forceinline__ unsigned bits(bool of_token) {
    return __ballot_sync(~0U, of_token) >> quad_lane() * kSteps & 0xFF;
  }

  /// The steps at which a column of a mask is set. It is that of unit `u`.
  __device__ __forceinline__ unsigned flags(const std::uint8_t* column, int pitch, int u) const {
    const unsigned own = place.exists(u) ? steps : 0;
    unsigned set = 0;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      set |= load_or_zero<1>(column + row(s) * pitch, has(own, s)) != 0 ? 1U << s : 0;
    }
    return set;
  }

  unsigned moves_;  ///< The steps that zoneout does not hold.
};

TORCHQRNN_INLINE int scan_jobs(const Args& args, int stage) {
  return args.tiling.groups * args.directions * parts(args.stages[stage].units, kColumnUnits);
}

/// Calls `function(segment, carry)` for each of this thread's segments of a stage, in turn.
template <typename T, typename R, bool Backward, typename Function>
__device__ __forceinline__ void for_each_segment(const Args& args, int level, int stage,
                                                 const Function& function) {
  const Sequences& batch = args.sequences;
  const Tiling& tiling = args.tiling;
  const unsigned columns = parts(args.stages[stage].units, kColumnUnits);
#pragma unroll 1
  for (unsigned job = blockIdx.x; job < scan_jobs(args, stage); job += gridDim.x) {
    const Place<T, R> place{args, level, static_cast<int>(job / columns & args.directions - 1),
                            stage, static_cast<int>(job % columns * kColumnUnits + 2 * quad())};
    const int first = (job / columns >> args.directions - 1) * tiling.group_sequences;
    const int last = min(first + tiling.group_sequences, static_cast<int>(batch.count())) - 1;
    int begin = first * tiling.span;
    int end = (last + 1) * tiling.span;
    if (batch.is_ragged()) {
      const Span span{batch.span(first).begin, batch.span(last).end};
      const bool reverse = place.layer().reverse != 0;
      begin = reverse ? batch.steps - span.end : span.begin;
      end = reverse ? batch.steps - span.begin : span.end;
    }
    const int start = begin / kCheckpointSteps * kCheckpointSteps;
    const int turns = parts(end - start, kThreads);
    typename Place<T, R>::Cell carry{};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      const int chunk = start + (Backward ? turns - 1 - turn : turn) * kThreads;
      function(Segment<T, R>(place, chunk, begin, end), carry);
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::stack
