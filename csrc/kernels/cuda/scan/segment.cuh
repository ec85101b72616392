// A thread's share of a tile: a few consecutive steps of a few neighbouring channels.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/scan/cuts.cuh"
#include "kernels/step.h"

namespace torchqrnn::kernels::cuda {

/// The channels of one thread. They all belong to one row.
struct Channels {
  std::int64_t first;
  std::int64_t b = 0;
  std::int64_t h = 0;
  Span span{0, 0};
  bool exist;

  __device__ __forceinline__ Channels(const Sequences& sequences, std::int64_t first_channel)
      : first(first_channel), exist(first_channel < sequences.channels()) {
    if (exist) {
      b = first / sequences.units;
      h = first - b * sequences.units;
      span = sequences.row_span(b);
    }
  }
};

/// One at a time, since a caller's cells need not be aligned.
template <typename Value, int Width>
__device__ __forceinline__ Lanes<Value, Width> load_cells(const void* cells, std::int64_t first) {
  Lanes<Value, Width> loaded;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    loaded.of[lane] = static_cast<const Value*>(cells)[first + lane];
  }
  return loaded;
}

template <typename T, typename R, int Width, int Steps, Cuts C>
class Segment {
 public:
  using Value = Accumulator<T>;
  using Pack = Packed<T, Width>;
  using Vector = Lanes<Value, Width>;
  using Activated = Step<R, Math<T>>;

  SegmentCuts<C, Steps> cuts;

  __device__ __forceinline__ Segment(const ScanArgs& args, const Channels& channels,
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

  /// Where this segment starts in an array.
  __device__ __forceinline__ std::int64_t offset(const Strided& layout) const {
    return layout.offset(cuts.first_place(), channels_.b, channels_.h);
  }

  /// How far it is from step `s` to the next.
  __device__ __forceinline__ std::int64_t stride(const Strided& layout, int s) const {
    return cuts.hop(s) * layout.step;
  }

  template <typename U = T>
  __device__ __forceinline__ U* start(void* data, const Strided& layout) const {
    return static_cast<U*>(data) + offset(layout);
  }

  /// Padding is never read; it comes back as zeros.
  template <bool MayRepeat>
  __device__ __forceinline__ void load(void* data, const Strided& layout,
                                       Pack (&packs)[Steps]) const {
    const T* source = start(data, layout);
    if (MayRepeat && Width > 1 && layout.unit == 0) {
#pragma unroll
      for (int s = 0; s < Steps; source += stride(layout, s++)) {
        packs[s] = Pack::repeat(source, is_valid(s));
      }
    } else {
#pragma unroll
      for (int s = 0; s < Steps; source += stride(layout, s++)) {
        packs[s] = Pack::template load<R::kPooling>(source, is_valid(s));
      }
    }
  }

  /// Padding gets zeros.
  __device__ __forceinline__ void store(T* target, int s, const Value (&values)[Width]) const {
    Pack::round(values).store(target, is_stored(s), R::kPooling && !is_valid(s));
  }

  /// Issues every load before anything waits for one.
  __device__ __forceinline__ void load_gates() {
    load<false>(args_.gates[0].data, args_.gates[0], raw_[0]);
#pragma unroll
    for (int g = 1; g < R::kGates; ++g) {
      load<!R::kPooling>(args_.gates[g].data, args_.gates[R::kPooling ? 0 : g], raw_[g]);
    }
    cuts.receive(args_);
    if (R::kPooling && args_.mask.data != nullptr) {
      close_masked_gates();
      hold_last_load();
    }
  }

  /// All steps at once, so that no branch at a cut keeps their latencies from overlapping.
  __device__ __forceinline__ void activate(Activated (&gates)[Steps][Width]) const {
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        Value raw[R::kGates];
#pragma unroll
        for (int g = 0; g < R::kGates; ++g) {
          raw[g] = raw_[g][s][lane];
        }
        gates[s][lane] =
            Activated::activate(raw, is_valid(s) ? static_cast<Value>(args_.gate_scale) : 0,
                                static_cast<Value>(args_.forget_sign));
      }
    }
  }

  /// In a ragged batch, where this thread's channels are in the state of step `s`'s sequence.
  __device__ __forceinline__ std::int64_t state_offset(int s) const {
    return args_.owner(first_step_ + s, 0) * args_.units + channels_.h;
  }

  /// Those channels of an optional array of cells, or zeros.
  __device__ __forceinline__ Vector load_state(const void* cells, int s) const {
    return cells != nullptr ? load_cells<Value, Width>(cells, state_offset(s)) : Vector{};
  }

  /// At a cut, puts the cell with which step `s` starts in the place of the one that arrives.
  __device__ __forceinline__ void restart(int s, Vector& cell) const {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      cell.of[lane] = cuts.at(s) ? 0 : cell.of[lane];
    }
    if (args_.first_cells != nullptr && cuts.opens(s) && !cuts.is_reset(s)) {
      cell = load_state(args_.first_cells, s);
    }
  }

  /// The checkpoint at or before this segment's first step.
  __device__ __forceinline__ Vector& checkpoint() const {
    const std::int64_t row = static_cast<std::uint64_t>(first_step_) / kCheckpointSteps;
    Value* cells = static_cast<Value*>(args_.checkpoints) + row * args_.channels();
    return *reinterpret_cast<Vector*>(cells + channels_.first);
  }

  __device__ __forceinline__ int segments_since_checkpoint() const {
    static_assert(kCheckpointSteps % Steps == 0);
    return static_cast<unsigned>(first_step_) % kCheckpointSteps / Steps;
  }

 private:
  __device__ __forceinline__ int within(std::int64_t step) const {
    return static_cast<int>(min(max(step - first_step_, std::int64_t{0}), std::int64_t{Steps}));
  }

  /// The assembler moves loads that a branch does not touch to after it, and so after the wait for
  /// the others: a second trip to memory. A write that never happens keeps the last one in its
  /// place, and the others come before it.
  __device__ __forceinline__ void hold_last_load() {
    auto& word = raw_[R::kGates - 1][Steps - 1].words[0];
    word = args_.steps < 0 ? 0 : word;
  }

  /// Zoneout as σ(−∞) = 0, so that a scan without a mask pays nothing for it.
  __device__ __forceinline__ void close_masked_gates() {
    const Value closed = -INFINITY;
    const auto* source = start<std::uint8_t>(args_.mask.data, args_.mask);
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
        if ((words[lane / 4] & (0xFFU << (lane % 4 * 8))) == 0) {
          raw_[kForgetGate][s].set(lane, closed * static_cast<Value>(args_.forget_sign));
          if constexpr (R::kInputGate != kNoGate) {
            raw_[R::kInputGate][s].set(lane, closed);
          }
        }
      }
    }
  }

  const ScanArgs& args_;
  const Channels& channels_;
  std::int64_t first_step_;
  int begin_;
  int end_;
  int stored_;
  Pack raw_[R::kGates][Steps];
};

}  // namespace torchqrnn::kernels::cuda
