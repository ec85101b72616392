// A thread's share of a tile: a few consecutive steps of a few neighbouring channels.
#pragma once

#include "kernels/cuda/scan/channels.cuh"
#include "kernels/cuda/scan/cuts.cuh"
#include "kernels/step.h"

namespace torchqrnn::kernels::cuda {

/// It has `Width` cells.
template <typename T, typename R, int Width, int Steps, Cuts C>
class Segment {
 public:
  using Value = Accumulator<T>;
  using Activated = Step<R, Math<T>>;
  using Cell = typename Activated::Cell;
  using Pack = CellPack<T, Cell, Width>;
  using Vector = Lanes<Cell, Width>;
  using Own = Channels<R::kUnits>;

  /// A single pair may lack a unit, and need not be aligned.
  static constexpr bool kIsLoose = R::kUnits == 2 && Width == 1;

  /// They stay the same for all of a thread's segments.
  struct CellConstants {
    Constants<Value> of[Width];

    __device__ __forceinline__ CellConstants(const ScanArgs& args, const Own& channels) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        of[lane] = args.constants<R, T, Value>(channels.h + lane * R::kUnits);
      }
    }
  };

  SegmentCuts<C, Steps> cuts;

  __device__ __forceinline__ Segment(const ScanArgs& args, const Own& channels,
                                     std::int64_t first_step)
      : args_(args),
        channels_(channels),
        first_step_(first_step),
        begin_(within(channels.span.begin)),
        end_(within(channels.span.end)),
        stored_(channels.exist ? within(args.steps) : 0) {
    cuts.request(args, first_step, channels.b, channels.span.begin < first_step ? -1 : begin_,
                 channels.span.end > first_step + Steps ? Steps + 1 : end_);
  }

  __device__ __forceinline__ bool is_valid(int s) const { return begin_ <= s && s < end_; }
  __device__ __forceinline__ bool is_stored(int s) const { return s < stored_; }

  /// The index of the row's last step, if this segment holds it.
  __device__ __forceinline__ int last_step() const {
    return begin_ < end_ && first_step_ + end_ == channels_.span.end ? end_ - 1 : -1;
  }

  /// Where this segment starts in an array. That of a shared gate, or a mask, has a column per
  /// cell.
  __device__ __forceinline__ std::int64_t offset(const Strided& layout,
                                                 bool by_cell = false) const {
    return layout.offset(cuts.first_place(), channels_.b,
                         by_cell ? channels_.h >> (R::kUnits - 1) : channels_.h);
  }

  /// How far it is from step `s` to the next.
  __device__ __forceinline__ std::int64_t stride(const Strided& layout, int s) const {
    return cuts.hop(s) * layout.step;
  }

  template <typename U = T>
  __device__ __forceinline__ U* start(void* data, const Strided& layout,
                                      bool by_cell = false) const {
    return static_cast<U*>(data) + offset(layout, by_cell);
  }

  /// Padding is never read; it comes back as zeros.
  template <bool MayRepeat>
  __device__ __forceinline__ void load(void* data, const Strided& layout, Pack (&packs)[Steps],
                                       int gate = 0) const {
    const T* source = start(data, layout, is_shared<R>(gate));
    if (MayRepeat && Width > 1 && layout.unit == 0) {
#pragma unroll
      for (int s = 0; s < Steps; source += stride(layout, s++)) {
        packs[s].repeat(source, is_valid(s));
      }
    } else {
#pragma unroll
      for (int s = 0; s < Steps; source += stride(layout, s++)) {
        packs[s].template load<R::kPooling>(source, seconds(gate, layout.unit), is_valid(s));
      }
    }
  }

  /// Padding gets zeros.
  __device__ __forceinline__ void store(T* target, int s, const Cell (&values)[Width],
                                        int gate = 0) const {
    Pack::store(target, seconds(gate, 1), values, is_stored(s), R::kPooling && !is_valid(s));
  }

  /// Issues every load before anything waits for one.
  __device__ __forceinline__ void load_gates() {
    load<false>(args_.gates[0].data, args_.gates[0], raw_[0]);
#pragma unroll
    for (int g = 1; g < R::kGates; ++g) {
      load<!R::kPooling>(args_.gates[g].data, args_.gates[R::kPooling ? 0 : g], raw_[g], g);
    }
    cuts.receive(args_);
    if (R::kPooling && args_.mask.data != nullptr) {
      close_masked_gates();
      hold_last_load();
    }
  }

  /// All steps at once, so that no branch at a cut keeps their latencies from overlapping.
  __device__ __forceinline__ void activate(Activated (&gates)[Steps][Width],
                                           const CellConstants& constants) const {
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        Cell raw[R::kGates];
#pragma unroll
        for (int g = 0; g < R::kGates; ++g) {
          raw[g] = raw_[g][s].get(lane, is_shared<R>(g));
        }
        const bool moves =
            is_valid(s) && (R::kUnits == 1 || (stopped_ & 1U << (s * Width + lane)) == 0);
        gates[s][lane] =
            Activated::activate(raw, moves ? static_cast<Value>(args_.gate_scale) : 0,
                                static_cast<Value>(args_.forget_sign), constants.of[lane]);
      }
    }
  }

  /// One unit at a time, since a caller's states need not be aligned.
  template <typename U = Value>
  __device__ __forceinline__ Vector load_cells(const void* states, std::int64_t first) const {
    Vector loaded;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      loaded.of[lane] =
          load_cell<Cell>(static_cast<const U*>(states) + first + lane * R::kUnits, is_whole());
    }
    return loaded;
  }

  __device__ __forceinline__ void store_cells(void* states, std::int64_t first,
                                              const Vector& cells) const {
    if constexpr (kIsLoose) {
      store_cell(static_cast<Value*>(states) + first, cells.of[0], is_whole());
    } else {
      *reinterpret_cast<Vector*>(static_cast<Value*>(states) + first) = cells;
    }
  }

  /// `output` is where it was stored, or null for zeros.
  __device__ __forceinline__ void store_last_state(std::int64_t first, const Vector& cells,
                                                   const T* output) const {
    store_cells(args_.carry_out, first, cells);
    T* target = static_cast<T*>(args_.last_output) + first;
    if constexpr (kIsLoose) {
      store_cell(target, output != nullptr ? load_cell<Cell>(output, is_whole()) : Cell{},
                 is_whole());
    } else {
      using Outputs = Lanes<T, Width * R::kUnits>;
      *reinterpret_cast<Outputs*>(target) =
          output != nullptr ? *reinterpret_cast<const Outputs*>(output) : Outputs{};
    }
  }

  /// In a ragged batch, where this thread's channels are in the state of step `s`'s sequence.
  __device__ __forceinline__ std::int64_t state_offset(int s) const {
    return args_.owner(first_step_ + s, 0) * args_.units + channels_.h;
  }

  /// Those channels of an optional array of cells, or zeros.
  __device__ __forceinline__ Vector load_state(const void* cells, int s) const {
    return cells != nullptr ? load_cells(cells, state_offset(s)) : Vector{};
  }

  /// At a cut, puts the cell with which step `s` starts in the place of the one that arrives.
  __device__ __forceinline__ void restart(int s, Vector& cell) const {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      cell.of[lane] = cuts.at(s) ? Cell{} : cell.of[lane];
    }
    if (args_.first_cells != nullptr && cuts.opens(s) && !cuts.is_reset(s)) {
      cell = load_state(args_.first_cells, s);
    }
  }

  /// The checkpoint at or before this segment's first step.
  __device__ __forceinline__ Vector load_checkpoint() const {
    return kIsLoose ? load_cells(checkpoint(), 0) : *reinterpret_cast<const Vector*>(checkpoint());
  }

  __device__ __forceinline__ void store_checkpoint(const Vector& cells) const {
    *reinterpret_cast<Vector*>(checkpoint()) = cells;
  }

  __device__ __forceinline__ int segments_since_checkpoint() const {
    static_assert(kCheckpointSteps % Steps == 0);
    return static_cast<unsigned>(first_step_) % kCheckpointSteps / Steps;
  }

 private:
  __device__ __forceinline__ Value* checkpoint() const {
    const std::int64_t row = static_cast<std::uint64_t>(first_step_) / kCheckpointSteps;
    return static_cast<Value*>(args_.checkpoints) + row * args_.channels() + channels_.first;
  }

  __device__ __forceinline__ bool is_whole() const { return !kIsLoose || channels_.is_whole; }

  __device__ __forceinline__ Seconds seconds(int gate, std::int64_t unit_stride) const {
    return {is_shared<R>(gate),
            (is_shared<R>(gate) ? (args_.units + 1) >> 1 : 1) * (kIsLoose ? unit_stride : 1),
            is_whole()};
  }

  __device__ __forceinline__ int within(std::int64_t step) const {
    return static_cast<int>(min(max(step - first_step_, std::int64_t{0}), std::int64_t{Steps}));
  }

  /// The assembler moves loads that a branch does not touch to after it, and so after the wait for
  /// the others: a second trip to memory. A write that never happens keeps the last one in its
  /// place, and the others come before it.
  __device__ __forceinline__ void hold_last_load() {
    auto& word = raw_[R::kGates - 1][Steps - 1].parts[R::kUnits - 1].words[0];
    word = args_.steps < 0 ? 0 : word;
  }

  /// Zoneout as σ(−∞) = 0, so that a scan without a mask pays nothing for it. That would not stop
  /// a turn, so pairs get a scale of zero.
  __device__ __forceinline__ void close_masked_gates() {
    [[maybe_unused]] const Value closed = -INFINITY;
    const auto* source = start<std::uint8_t>(args_.mask.data, args_.mask, /*by_cell=*/true);
    Bits<Width> masks[Steps];
#pragma unroll
    for (int s = 0; s < Steps; source += stride(args_.mask, s++)) {
      masks[s] = load_or_zero<Width>(source, is_valid(s));
    }
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      std::uint32_t words[sizeof masks[s] / 4];
      memcpy(words, &masks[s], sizeof words);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const bool is_stopped = (words[lane / 4] & (0xFFU << (lane % 4 * 8))) == 0;
        if constexpr (R::kUnits == 2) {
          stopped_ |= static_cast<unsigned>(is_stopped) << (s * Width + lane);
        } else if (is_stopped) {
          raw_[kForgetGate][s].set(lane, closed * static_cast<Value>(args_.forget_sign));
          if constexpr (R::kInputGate != kNoGate) {
            raw_[R::kInputGate][s].set(lane, closed);
          }
        }
      }
    }
  }

  const ScanArgs& args_;
  const Own& channels_;
  std::int64_t first_step_;
  int begin_;
  int end_;
  int stored_;
  unsigned stopped_ = 0;
  Pack raw_[R::kGates][Steps];
};

}  // namespace torchqrnn::kernels::cuda
