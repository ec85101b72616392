#include "ops/cuda/launch_plan.h"

#include <algorithm>

namespace torchqrnn::ops::cuda {
namespace {

constexpr int kWarp = 32;

bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

bool scan_is_vectorizable(const ScanArgs& args, ScanKind kind) {
  const int width = segment_shape(kind, true).width;
  const auto fits = [&](const Strided& array, bool may_repeat) {
    return (may_repeat && array.unit == 0) || is_vectorizable(array, width, kind.element_bytes);
  };
  bool all = args.units % width == 0 && is_aligned(args.checkpoints, 16) &&
             is_vectorizable(args.mask, width, 1) && fits(args.output, kind.backward);
  for (int gate = 0; gate < gate_count(kind.rule); ++gate) {
    all = all && fits(args.gates[gate], gate > 0 && !is_pooling(kind.rule)) &&
          fits(args.gate_grads[gate], false);
  }
  return all;
}

struct Block {
  int lanes;
  int segments;
  bool chained;
};

Block choose_block(const ScanArgs& args, ScanKind kind, SegmentShape shape, int multiprocessors) {
  const std::int64_t vectors = ceil_div(args.channels(), shape.width);
  const std::int64_t resident = std::int64_t{multiprocessors} * shape.blocks_per_sm * kMaxThreads;
  const std::int64_t segments_in_all = ceil_div(args.steps, shape.steps);
  // Fewer lanes than these would use only a part of each cache line.
  const int min_lanes = shape.width == 1 ? kWarp : 8;

  // A tile has a thread per channel to carry the value, and backward starts it at a checkpoint.
  int segments = std::max({shape.width, 2, kind.backward ? kCheckpointSteps / shape.steps : 1});
  // Cut time until the GPU is full, but keep all blocks resident: a second wave would run alone.
  while (segments * min_lanes < kMaxThreads && segments < segments_in_all &&
         vectors * segments * 2 <= resident) {
    segments *= 2;
  }
  const int threads = shape.width == 1 ? kMaxThreads : kMaxThreads / 2;
  const int lanes = std::max(min_lanes, threads / segments);

  // Chaining costs a memset and a wait, which a short column cannot win back.
  if (segments_in_all <= std::int64_t{2} * segments) {
    return {lanes, segments, false};
  }
  if (vectors * segments * 10 < resident * 6) {
    int few_lanes = min_lanes;
    while (few_lanes / 2 >= vectors) {
      few_lanes /= 2;
    }
    return {few_lanes, kMaxThreads / few_lanes, true};
  }
  // Unaligned columns share memory sectors. Blocks that walk alone drift apart, and a sector then
  // leaves the cache half written; chained blocks keep in step.
  if (shape.width == 1 && kind.backward) {
    segments = std::min(segments, 4);
    return {kMaxThreads / segments, segments, true};
  }
  return {lanes, segments, false};
}

/// Each wait on a predecessor is a round trip to L2, so enough of them must overlap.
int choose_reach(int columns, int segments, int multiprocessors) {
  int reach = 1;
  while (reach < std::min(segments, kWarp) && std::int64_t{reach} * columns < multiprocessors) {
    reach *= 2;
  }
  return reach;
}

}  // namespace

bool is_vectorizable(const Strided& array, int width, int element_bytes) {
  return array.data == nullptr ||
         (array.unit == 1 && array.step % width == 0 && array.batch % width == 0 &&
          is_aligned(array.data, width * element_bytes));
}

ScanPlan plan_scan(const ScanArgs& args, ScanKind kind, int multiprocessors) {
  ScanPlan plan;
  plan.vectorized = scan_is_vectorizable(args, kind);
  const SegmentShape shape = segment_shape(kind, plan.vectorized);
  const Block block = choose_block(args, kind, shape, multiprocessors);
  plan.lanes = block.lanes;
  plan.segments = block.segments;

  const std::int64_t tile_width = std::int64_t{block.lanes} * shape.width;
  const std::int64_t tile_steps = std::int64_t{block.segments} * shape.steps;
  Tiling& tiling = plan.tiling;
  tiling.columns = static_cast<int>(ceil_div(args.channels(), tile_width));
  // Without steps, one tile still hands the state through.
  tiling.tiles = static_cast<int>(std::max<std::int64_t>(ceil_div(args.steps, tile_steps), 1));
  plan.blocks = tiling.columns;

  const std::size_t value_bytes = std::max(kind.element_bytes, 4);
  if (block.chained && tiling.tiles > 1) {
    tiling.reach = choose_reach(tiling.columns, block.segments, multiprocessors);
    plan.blocks *= tiling.tiles;
    plan.mailbox_bytes = value_bytes * kLettersPerTile * tiling.tiles * args.channels();
  }
  plan.shared_bytes =
      value_bytes * tile_width * (scan_arrays(kind.backward) * block.segments + 2 * tiling.reach);
  return plan;
}

}  // namespace torchqrnn::ops::cuda
