// Carries cells forwards, or their gradients backwards, through a tile's segments and on to the
// next tile. Four neighbouring lanes hold a cell's eight segments.
#pragma once

#include "kernels/cuda/sm90/fragment.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// What some steps do to a value.
template <typename Cell>
struct Map {
  using Cutting = Affine<Cell, true>;

  Cell decay = unity<Cell>();
  Cell gain{};

  __device__ __forceinline__ Cell operator()(Cell value) const {
    return Cutting::apply(decay, gain, value);
  }
  __device__ __forceinline__ bool forgets() const { return Cutting::forgets(decay); }
  __device__ __forceinline__ Map then(const Map& next) const {
    return {Cutting::chain(decay, next.decay), next(gain)};
  }
};

template <bool Backward, typename Cell>
__device__ __forceinline__ Map<Cell> map_of_earlier_lane(const Map<Cell>& map, int distance) {
  const auto fetch = [&](Cell cell) {
    return by_unit<Cell>([&](int u) {
      return Backward ? __shfl_down_sync(~0U, part(cell, u), distance, 4)
                      : __shfl_up_sync(~0U, part(cell, u), distance, 4);
    });
  };
  const Map<Cell> other{fetch(map.decay), fetch(map.gain)};
  const int position = Backward ? 3 - threadIdx.x % 4 : threadIdx.x % 4;
  return position >= distance ? other : Map<Cell>{};
}

template <bool Backward, typename Work>
class Carry {
  using Cell = typename Work::Cell;
  using Map = sm90::Map<Cell>;
  static constexpr int kRuns = Work::kRuns;
  static constexpr int kCells = kRuns / 2;

 public:
  /// Asks early for the neighbour's look-back slots, which are mostly there already.
  __device__ __forceinline__ explicit Carry(const Work& work) : work_(work) {
    const int neighbour = work.job.tile + (Backward ? 1 : -1);
    if (__shfl_sync(~0U, !work.has_end(kFirst, kEntry), Backward ? 3 : 0) && neighbour >= 0 &&
        neighbour < work.args.tiling.tiles) {
      read_slots();
    }
  }

  /// From each run's map, the value that enters it. The maps are marked where they are cut.
  __device__ __forceinline__ void enter(Map (&maps)[kRuns], Cell (&entering)[kRuns]) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (work_.is_reset_by(run, Work::kSteps - 1)) {
        maps[run].decay = Map::Cutting::forgetting();
      }
      entering[run] = Cell{};
    }
    if (work_.direction().carry_in != nullptr) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        // An empty sequence's state must not meet its padding, which would make NaN of an infinity.
        entering[run] = work_.steps(run) > 0 ? work_.given(run, kEntry) : Cell{};
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (work_.has_end(run, kEntry)) {
        maps[run] = {Map::Cutting::forgetting(), maps[run](entering[run])};
      }
    }

    Map through[kCells];
    Map before[kCells];
#pragma unroll
    for (int u = 0; u < kCells; ++u) {
      through[u] = maps[2 * u + kFirst].then(maps[2 * u + 1 - kFirst]);
      through[u] = map_of_earlier_lane<Backward>(through[u], 1).then(through[u]);
      through[u] = map_of_earlier_lane<Backward>(through[u], 2).then(through[u]);
      before[u] = map_of_earlier_lane<Backward>(through[u], 1);
    }
    exchange_carries(through);
#pragma unroll
    for (int u = 0; u < kCells; ++u) {
      const int first = 2 * u + kFirst;
      const int second = 2 * u + 1 - kFirst;
      const Cell value = before[u](arriving_[u]);
      entering[first] = work_.has_end(first, kEntry) ? entering[first] : value;
      entering[second] = work_.has_end(second, kEntry) ? entering[second] : maps[first](value);
    }
  }

 private:
  static constexpr unsigned kEntry = Backward ? Segment::kCloses : Segment::kOpens;
  static constexpr int kFirst = Backward ? 1 : 0;

  __device__ __forceinline__ LookbackSlot<Cell>& slot(int tile, int u) const {
    return reinterpret_cast<LookbackSlot<Cell>&>(
        Tables(work_.args).slots(tile, work_.job.column)[column_unit<typename Work::Rule>(u)]);
  }

  __device__ __forceinline__ void read_slots() {
#pragma unroll
    for (int u = 0; u < kCells; ++u) {
      slot(work_.job.tile + (Backward ? 1 : -1), u).read(arriving_[u]);
    }
  }

  __device__ __forceinline__ void exchange_carries(const Map (&through)[kCells]) {
    const auto post = [&] {
      if (threadIdx.x % 4 == (Backward ? 0 : 3)) {
#pragma unroll
        for (int u = 0; u < kCells; ++u) {
          slot(work_.job.tile, u).post(through[u](arriving_[u]));
        }
      }
    };
    // Behind a cut, the next tile need not wait for the one before this.
    const bool is_cut = through[0].forgets() && through[kCells - 1].forgets();
    if (is_cut) {
      post();
    }
#pragma unroll 1
    while (__any_sync(~0U, LookbackSlot<Cell>::is_empty(arriving_[0]) ||
                               LookbackSlot<Cell>::is_empty(arriving_[kCells - 1]))) {
      read_slots();
    }
    if (!is_cut) {
      post();
    }
  }

  const Work& work_;
  Cell arriving_[kCells] = {};
};

/// Hands the value that leaves each sequence to the caller. An empty one hands on what it got.
template <bool Backward, typename Work>
__device__ __forceinline__ void store_leaving(const Work& work, int run,
                                              typename Work::Cell value) {
  constexpr unsigned kExit = Backward ? Segment::kOpens : Segment::kCloses;
  if (work.has_state(run, kExit)) {
    value = work.steps(run) > 0 ? value : work.given(run, kExit);
    store_cell(work.direction().carry_out + work.state(run), value, work.is_whole());
    if (auto* rounded = static_cast<typename Work::Scalar*>(work.direction().rounded_cell);
        !Backward && rounded != nullptr) {
      store_cell(rounded + work.state(run), value, work.is_whole());
    }
  }
}

}  // namespace torchqrnn::kernels::cuda::sm90
