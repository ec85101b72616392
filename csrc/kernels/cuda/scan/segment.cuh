// A thread's share of a tile: a few consecutive steps of a few neighbouring channels.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/step.h"

namespace torchqrnn::ops::cuda {

/// The channels of one thread. They all belong to one sequence.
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
      span = sequences.span(b);
    }
  }
};

template <typename T, Rule R, int Width, int Steps>
class Segment {
 public:
  using Value = Accumulator<T>;
  using Pack = Packed<T, Width>;
  using Gates = Step<R, Math<T>>;

  __device__ __forceinline__ Segment(const ScanArgs& args, const Channels& channels,
                                     std::int64_t first_step)
      : args_(args),
        channels_(channels),
        first_step_(first_step),
        begin_(within(channels.span.begin)),
        end_(within(channels.span.end)),
        stored_(channels.exist ? within(args.steps) : 0) {}

  __device__ __forceinline__ bool is_valid(int s) const { return begin_ <= s && s < end_; }
  __device__ __forceinline__ bool is_stored(int s) const { return s < stored_; }

  /// The index of the sequence's last step, if this segment holds it.
  __device__ __forceinline__ int last_step() const {
    return begin_ < end_ && first_step_ + end_ == channels_.span.end ? end_ - 1 : -1;
  }

  /// Where this segment starts in an array.
  __device__ __forceinline__ std::int64_t offset(const Strided& layout) const {
    return layout.offset(first_step_, channels_.b, channels_.h);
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
      for (int s = 0; s < Steps; ++s, source += layout.step) {
        packs[s] = Pack::repeat(source, is_valid(s));
      }
    } else {
#pragma unroll
      for (int s = 0; s < Steps; ++s, source += layout.step) {
        packs[s] = Pack::load(source, is_valid(s));
      }
    }
  }

  /// Padding gets zeros.
  __device__ __forceinline__ void store(T* target, int s, const Value (&values)[Width]) const {
    Pack::round(values).store(target, is_stored(s), is_pooling(R) && !is_valid(s));
  }

  /// Issues every load before anything waits for one.
  __device__ __forceinline__ void load_gates() {
    load<false>(args_.gates[0].data, args_.gates[0], raw_[0]);
#pragma unroll
    for (int g = 1; g < Gates::kGates; ++g) {
      load<!is_pooling(R)>(args_.gates[g].data, args_.gates[is_pooling(R) ? 0 : g], raw_[g]);
    }
    if (is_pooling(R) && args_.mask.data != nullptr) {
      close_masked_gates();
    }
  }

  __device__ __forceinline__ Gates activate(int s, int lane) const {
    Value raw[Gates::kGates];
#pragma unroll
    for (int g = 0; g < Gates::kGates; ++g) {
      raw[g] = raw_[g][s][lane];
    }
    return Gates::activate(raw, is_valid(s) ? static_cast<Value>(args_.gate_scale) : 0,
                           static_cast<Value>(args_.forget_sign));
  }

  /// The checkpoint at or before this segment's first step.
  __device__ __forceinline__ Lanes<Value, Width>& checkpoint() const {
    const std::int64_t row = static_cast<std::uint64_t>(first_step_) / kCheckpointSteps;
    Value* cells = static_cast<Value*>(args_.checkpoints) + row * args_.channels();
    return *reinterpret_cast<Lanes<Value, Width>*>(cells + channels_.first);
  }

  __device__ __forceinline__ int segments_since_checkpoint() const {
    static_assert(kCheckpointSteps % Steps == 0);
    return static_cast<unsigned>(first_step_) % kCheckpointSteps / Steps;
  }

 private:
  __device__ __forceinline__ int within(std::int64_t step) const {
    return static_cast<int>(min(max(step - first_step_, std::int64_t{0}), std::int64_t{Steps}));
  }

  /// Zoneout as σ(−∞) = 0, so that a scan without a mask pays nothing for it.
  __device__ __forceinline__ void close_masked_gates() {
    const Value closed = -INFINITY;
    const auto* source = start<std::uint8_t>(args_.mask.data, args_.mask);
    Bits<Width> masks[Steps];
#pragma unroll
    for (int s = 0; s < Steps; ++s, source += args_.mask.step) {
      masks[s] = load_or_zero<Width>(source, is_valid(s));
    }
#pragma unroll
    for (int s = 0; s < Steps; ++s) {
      std::uint32_t words[sizeof masks[s] / 4];
      memcpy(words, &masks[s], sizeof words);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        if ((words[lane / 4] & (0xFFU << (lane % 4 * 8))) == 0) {
          raw_[1][s].set(lane, closed * static_cast<Value>(args_.forget_sign));
          if constexpr (R == Rule::IFO) {
            raw_[3][s].set(lane, closed);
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
  Pack raw_[Gates::kGates][Steps];
};

}  // namespace torchqrnn::ops::cuda
