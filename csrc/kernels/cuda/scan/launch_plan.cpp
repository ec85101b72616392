#include "kernels/cuda/scan/launch_plan.h"

#include <algorithm>

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kCacheLine = 128;
constexpr int kSector = 32;

bool scan_is_vectorizable(const ScanArgs& args, ScanKind kind) {
  const int width = segment_shape(kind, Access::Vector).width;
  const auto fits = [&](const Strided& array, bool may_repeat) {
    return (may_repeat && array.unit == 0) || is_vectorizable(array, width, kind.element_bytes);
  };
  bool all = args.units % width == 0 && is_aligned(args.checkpoints, 16) &&
             is_vectorizable(args.mask, width / kind.rule.cell_units, 1) &&
             fits(args.output, kind.backward);
  for (int gate = 0; gate < kind.rule.gates; ++gate) {
    all = all && fits(args.gates[gate], gate > 0 && !kind.rule.is_pooling) &&
          fits(args.gate_grads[gate], false);
  }
  return all;
}

/// Whether the GPU can hold all the segments in two waves.
bool is_small(const ScanArgs& args, SegmentShape shape, int multiprocessors) {
  return ceil_div(args.channels(), shape.width) * ceil_div(args.steps, shape.steps) <=
         std::int64_t{2} * multiprocessors * shape.blocks_per_sm * kMaxThreads;
}

Access choose_access(const ScanArgs& args, ScanKind kind, int multiprocessors) {
  if (!scan_is_vectorizable(args, kind)) {
    return Access::Scalar;
  }
  const SegmentShape shape = segment_shape(kind, Access::Vector);
  const bool several_tiles = args.steps > std::int64_t{kMaxThreads} / 4 * shape.steps;
  return several_tiles && is_small(args, shape, multiprocessors) ? Access::Narrow : Access::Vector;
}

struct Block {
  int lanes;
  int segments;
  bool chained;
};

/// A block for a chain, `lanes` wide, or narrower if that would leave few columns.
Block chained_block(int lanes, std::int64_t vectors, int width) {
  const int narrowest = width == 1 ? kWarp : 4;
  while (lanes / 2 >= vectors || (lanes > narrowest && lanes * (width == 1 ? 16 : 8) > vectors)) {
    lanes /= 2;
  }
  return {lanes, kMaxThreads / lanes, true};
}

Block choose_block(const ScanArgs& args, ScanKind kind, SegmentShape shape, int multiprocessors) {
  const bool scalar = shape.width == 1;
  const std::int64_t vectors = ceil_div(args.channels(), shape.width);
  const std::int64_t resident = std::int64_t{multiprocessors} * shape.blocks_per_sm * kMaxThreads;
  const std::int64_t segments_in_all = ceil_div(args.steps, shape.steps);
  // A row of a tile should fill a cache line. Only a small problem, which is bound by latency,
  // gains by spreading itself thinner.
  int min_lanes = std::min(kWarp, kCacheLine / (shape.width * kind.element_bytes));
  if (!scalar && is_small(args, shape, multiprocessors)) {
    min_lanes /= 2;
  }

  // Cut time until the GPU is full, but keep all blocks resident: a second wave would run alone.
  int segments = kMinSegments;
  while (segments * min_lanes < kMaxThreads && segments < segments_in_all &&
         vectors * segments * 2 <= resident) {
    segments *= 2;
  }
  // Small blocks share out more evenly among the multiprocessors.
  const int lanes = std::max(min_lanes, kMaxThreads / 2 / segments);

  // Chaining costs a memset and a wait, which a short column cannot win back.
  if (segments_in_all <= std::int64_t{2} * segments) {
    return {lanes, segments, false};
  }
  // Unaligned columns share memory sectors. Blocks that walk alone drift apart, and a sector then
  // leaves the cache half used; chained blocks keep in step. Half pooling forward is bound by its
  // arithmetic instead.
  const bool unaligned = scalar || args.units * kind.element_bytes % kSector != 0;
  const bool by_arithmetic = kind.rule.is_pooling && kind.element_bytes == 2 && !kind.backward;
  if (unaligned && !by_arithmetic && args.steps >= std::int64_t{16} * shape.steps) {
    return chained_block(scalar ? 2 * kWarp : kWarp, vectors, shape.width);
  }
  if (vectors * segments * 10 < resident * 7) {
    return chained_block(scalar ? kWarp : 16, vectors, shape.width);
  }
  // With one or two waves and a bit, the bit runs alone. More and shorter waves hide it.
  if (!scalar && kind.rule.is_pooling && vectors * segments > resident &&
      vectors * segments < 3 * resident && segments_in_all >= 64) {
    return {16, 16, false};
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

ScanPlan plan_scan(const ScanArgs& args, ScanKind kind, int multiprocessors) {
  ScanPlan plan;
  plan.access = choose_access(args, kind, multiprocessors);
  const SegmentShape shape = segment_shape(kind, plan.access);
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
    plan.lookback_bytes = value_bytes * kSlotsPerTile * tiling.tiles * args.channels();
  }
  tiling.arrays = kind.backward ? kFirstSumArray + (kind.sums_gates ? kind.rule.gates : 0) : 2;
  plan.shared_bytes =
      value_bytes * tile_width * (tiling.arrays * block.segments + 2 * tiling.reach);
  plan.sum_rows = plan.blocks / tiling.columns * args.batch;
  return plan;
}

}  // namespace torchqrnn::kernels::cuda
