// Where a token is stored, and which steps its window reaches.
#pragma once

#include "kernels/cuda/stack/launch.h"

namespace torchqrnn::kernels::cuda::stack {

struct Token {
  const Args& args;
  int sequence = 0;
  int time = 0;
  int length = 0;  ///< Of the sequence, without its padding.
  int stored = 0;  ///< With it. 0 if there is no such token.
  int begin = 0;   ///< Of the sequence, in a ragged batch's tables.
  int checkpoint = 0;

  /// With a time that is left to the caller.
  static __device__ __forceinline__ Token of(const Args& args, int sequence, bool exists) {
    const Sequences& batch = args.sequences;
    Token token{args, sequence};
    token.length = token.stored = exists ? static_cast<int>(batch.steps) : 0;
    if (exists && (args.tiling.span == 0 || batch.lengths != nullptr)) {
      const Span span = batch.span(sequence);
      token.begin = static_cast<int>(span.begin);
      token.length = max(static_cast<int>(span.end - span.begin), 0);
      token.stored = args.tiling.span == 0 ? token.length : token.stored;
    }
    return token;
  }

  static __device__ __forceinline__ Token at(const Args& args, unsigned index, bool reverse) {
    const int steps = args.sequences.steps;
    const int span = args.tiling.span;
    const int row = span > 0 ? index / span : 0;
    const unsigned step = index - row * span;
    const int time = reverse ? steps - 1 - step : step;
    const bool exists = index < args.tiling.tokens && step < steps;
    Token token = of(args, exists && span == 0 ? args.sequences.owner(time, 0) : row, exists);
    token.time = time - token.begin;
    token.checkpoint = step / kCheckpointSteps * static_cast<int>(args.sequences.batch) + row;
    return token;
  }

  __device__ __forceinline__ bool holds(int other) const { return other >= 0 && other < length; }

  __device__ __forceinline__ int row(int other) const {
    return args.tiling.span == 0 ? static_cast<int>(args.sequences.place(begin + other))
                                 : other * args.step_rows + sequence * args.batch_rows;
  }

  /// Whether a reset lies between this time and the one before.
  __device__ __forceinline__ bool is_cut(int other) const {
    const Sequences& batch = args.sequences;
    return batch.resets.data != nullptr && holds(other) &&
           *batch.resets.at<std::uint8_t>(batch.place(begin + other),
                                          batch.is_ragged() ? 0 : sequence, 0) != 0;
  }

  __device__ __forceinline__ bool reaches(int other) const {
    bool is_clear = true;
    if (args.sequences.resets.data != nullptr) {
#pragma unroll 1
      for (int between = min(time, other) + 1; between <= max(time, other); ++between) {
        is_clear = is_clear && !is_cut(between);
      }
    }
    return is_clear;
  }

  /// The row that a layer's tap reads, or null for zeros.
  template <typename T>
  __device__ __forceinline__ const T* tap(int level, const Layer& layer, int source,
                                          int lag) const {
    const Source sizes = args.source(level, source);
    const int other = layer.reverse != 0 ? time + lag : time - lag;
    const void* rows = source == 0 ? args.levels[level].input : layer.cells;
    if (!holds(time) || !reaches(other)) {
      return nullptr;
    }
    if (holds(other)) {
      return static_cast<const T*>(rows) + row(other) * sizes.padded_features;
    }
    const auto* history = static_cast<const T*>(layer.histories[source]);
    const int step = sizes.taps - 1 + (other < 0 ? other : length - 1 - other);
    return history != nullptr
               ? history + (step * args.sequence_count + sequence) * sizes.padded_features
               : nullptr;
  }

  /// The row of the step whose tap reads this one, or −1.
  __device__ __forceinline__ int reader(const Layer& layer, int lag) const {
    const int other = layer.reverse != 0 ? time - lag : time + lag;
    return holds(other) && reaches(other) ? row(other) : -1;
  }
};

}  // namespace torchqrnn::kernels::cuda::stack
