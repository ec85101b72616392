#include "kernels/cuda/common/geometry.h"
#include "kernels/cuda/sm90/tables.cuh"

namespace torchqrnn::kernels::cuda::sm90 {
namespace {

/// The sequence that a segment belongs to, with its steps counted in the order of the scan.
class Walk {
 public:
  int sequence;
  int first_step;  ///< The segment's.
  int length = 0;
  int stored = 0;  ///< With its padding.

  __device__ Walk(const LayerArgs& args, int segment, bool reverse)
      : args_(args), reverse_(reverse) {
    const Sequences& batch = args.sequences;
    const Tiling& tiling = args.tiling;
    if (batch.is_ragged()) {
      sequence = 0;
      for (int end = batch.count(); end - sequence > 1;) {
        const int middle = sequence + (end - sequence) / 2;
        (first_segment(middle) <= segment ? sequence : end) = middle;
      }
      first_step = max(segment - first_segment(sequence), 0) * tiling.steps;
    } else {
      sequence = segment / tiling.sequence_segments;
      first_step = segment % tiling.sequence_segments * tiling.steps;
    }
    if (sequence < batch.count()) {
      const Span span = batch.span(sequence);
      begin_ = span.begin;
      length = max(static_cast<int>(span.end - span.begin), 0);
      stored = batch.is_ragged() ? length : batch.steps;
    }
  }

  __device__ int row(int step) const {
    return place(step) * args_.step_rows + batch_row() * args_.batch_rows;
  }

  /// Going backwards, a piece ends at its reset, so the step after it starts anew.
  __device__ bool is_reset(int step) const {
    const Strided& resets = args_.sequences.resets;
    return resets.data != nullptr && step >= reverse_ && step < length &&
           *resets.at<std::uint8_t>(place(step - reverse_), batch_row(), 0) != 0;
  }

 private:
  __device__ int first_segment(int of) const {
    return args_.tiling.first_segment(args_.sequences.span(of).begin, of);
  }

  __device__ int place(int step) const {
    return args_.sequences.place(begin_ + (reverse_ && step < length ? length - 1 - step : step));
  }

  __device__ int batch_row() const { return args_.sequences.is_ragged() ? 0 : sequence; }

  const LayerArgs& args_;
  int reverse_;
  int begin_ = 0;
};

__device__ Segment describe_segment(const Walk& walk, int steps) {
  const int valid_steps = min(max(walk.length - walk.first_step, 0), steps);
  // An empty sequence hands its state through its first segment.
  if (valid_steps == 0 && (walk.first_step > 0 || walk.stored == 0)) {
    return {-1, 0, 0, Segment::kOpens | Segment::kCloses};
  }
  Segment segment{walk.sequence, 0, static_cast<std::uint8_t>(valid_steps), 0};
  segment.ends |= walk.first_step == 0 ? Segment::kOpens : 0;
  segment.ends |= walk.first_step + valid_steps == walk.length ? Segment::kCloses : 0;
  for (int s = 0; s < valid_steps; ++s) {
    segment.resets |= static_cast<unsigned>(walk.is_reset(walk.first_step + s)) << s;
  }
  return segment;
}

/// A thread for each token of each direction.
__global__ void fill_tables(const __grid_constant__ LayerArgs args, std::int64_t progress_words,
                            std::int32_t* window_rows) {
  cudaTriggerProgrammaticLaunchCompletion();
  const Tiling& tiling = args.tiling;
  const Tables tables(args);
  const int direction = blockIdx.y;
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token >= tiling.tokens()) {
    return;
  }
  for (std::int64_t word = direction * tiling.tokens() + token; word < progress_words;
       word += tiling.directions * tiling.tokens()) {
    args.progress[word] = -1;
  }

  const int segment = token / tiling.steps;
  const Walk walk(args, segment, args.directions[direction].reverse != 0);
  const int step = walk.first_step + token % tiling.steps;
  if (step == walk.first_step) {
    tables.segments(direction)[segment] = describe_segment(walk, tiling.steps);
  }
  const bool is_step = step < walk.length;
  const int row = step < walk.stored ? walk.row(step) : 0;
  tables.rows(direction)[token] = is_step ? row : (step < walk.stored ? ~row : kNoRow);

  int tap = 0;
  for (int source = 0; source < kSources; ++source) {
    const bool has_history = args.directions[direction].sources[source].history_end != nullptr;
    bool visible = is_step;
    for (int lag = 0; lag < args.windows[source].taps; ++lag, ++tap) {
      const int read = step - lag;
      int read_row = kNoRow;
      if (visible && read >= 0) {
        read_row = walk.row(read);
      } else if (visible && has_history) {
        read_row = walk.sequence + read * static_cast<int>(args.sequences.count());
      }
      if (tap < tiling.taps) {
        tables.sources(direction, tap)[token] = read_row;
      }
      if (window_rows != nullptr && step < walk.stored) {
        const std::int64_t rows = args.sequences.steps * args.sequences.batch;
        window_rows[(direction * args.taps() + tap) * rows + row] = read_row;
      }
      visible = visible && !walk.is_reset(read);
    }
  }
}

}  // namespace

cudaError_t launch_tables(const LayerArgs& args, std::int64_t progress_words,
                          std::int32_t* window_rows, cudaStream_t stream) {
  const dim3 blocks(ceil_div(args.tiling.tokens(), kMaxThreads), args.tiling.directions);
  fill_tables<<<blocks, kMaxThreads, 0, stream>>>(args, progress_words, window_rows);
  return cudaGetLastError();
}

}  // namespace torchqrnn::kernels::cuda::sm90
