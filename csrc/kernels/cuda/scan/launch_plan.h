// The portable CUDA scan. This file says how a scan is cut up, and with launch_plan.cpp it holds
// every tuning constant.
//
// A step is an affine map of the cell, c ↦ decay·c + gain, and such maps compose. A thread loads a
// segment, which is a few steps of a few neighbouring channels, and reduces it to one map. A block
// is a tile of `lanes` by `segments` threads. It scans its segments' maps to find the cell that
// enters each, and every thread then replays its steps from registers. So memory is read once.
//
// Take four steps of c ↦ c/2 + 1 from c = 0, in two segments. Each reduces to c ↦ c/4 + 1.5. The
// scan of those maps says that 0 enters the first segment and 1.5 the second. The threads replay
// to 1, 1.5 and to 1.75, 1.875.
//
// The tiles over one range of channels form a column. With enough channels, one block walks a whole
// column. Otherwise each tile is a block, and gets its first cell from earlier tiles by look-back.
#pragma once

#include <cstddef>

#include "kernels/args.h"
#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda {

/// A tile has a multiple of this, and so a thread for each of its channels to carry the value.
inline constexpr int kMinSegments = 4;

/// A tile posts its decay, its gain and the value that leaves it.
inline constexpr int kSlotsPerTile = 3;

/// Shared arrays: a decay and a gain, in backward the cell's gain, and then each gate's sums.
inline constexpr int kFirstSumArray = 3;

/// Where the cell can start anew inside a row. Each has kernels of its own.
enum class Cuts : std::uint8_t {
  None,
  Resets,
  Any,  ///< A ragged batch, with or without resets.
};

inline Cuts cuts_of(const Sequences& sequences) {
  if (sequences.is_ragged()) {
    return Cuts::Any;
  }
  return sequences.has_cuts() ? Cuts::Resets : Cuts::None;
}

struct ScanKind {
  Rule rule;
  int element_bytes;
  bool backward;
  Cuts cuts = Cuts::None;
  bool sums_gates = false;  ///< For the bias, in the backward of a pooling.
};

enum class Access : std::uint8_t {
  Scalar,  ///< Any layout.
  Vector,
  Narrow,  ///< For a small problem, which is bound by latency: fewer channels and more steps.
};

/// What is fixed when a kernel is compiled.
struct SegmentShape {
  int width;
  int steps;
  int blocks_per_sm;  ///< Of kMaxThreads each; this caps the registers.
};

/// As many loads in flight as the registers hold. At least 4 steps, so that a tile spans whole
/// checkpoint intervals.
constexpr SegmentShape segment_shape(ScanKind kind, Access access) {
  const bool vectorized = access != Access::Scalar;
  const bool half = kind.element_bytes == 2;
  const bool pooling = kind.rule.is_pooling;
  if (kind.element_bytes == 8) {
    return {vectorized ? 2 : kind.rule.cell_units, 4, 2};
  }
  // A thread with a single pair moves its units one by one.
  if (kind.rule.cell_units == 2 && !vectorized) {
    return {2, kind.backward ? 4 : 8, 2};
  }
  const int blocks = pooling || kind.backward || (vectorized && !half) ? 2 : 3;
  // Cuts take registers of their own for each step.
  if (kind.cuts != Cuts::None && !vectorized) {
    return {1, 8, 2};
  }
  if (!vectorized) {
    const bool heavy = (pooling && kind.backward) || kind.rule.gates > 3;
    return heavy ? SegmentShape{1, 8, 3} : SegmentShape{1, 16, blocks};
  }
  // The other kinds have long segments already, or no registers for them.
  if (access == Access::Narrow && kind.backward && !pooling && !half) {
    return {2, 8, blocks};
  }
  // Halves also go four at a time. Eight would fill 16 bytes, but their float32 working values
  // leave room for half the steps, and that runs slower.
  const int burdens = static_cast<int>(!half) + static_cast<int>(pooling) +
                      static_cast<int>(kind.backward) + static_cast<int>(kind.rule.gates > 3);
  return {4, burdens >= 2 ? 4 : 8, blocks};
}

struct Tiling {
  void* lookback = nullptr;
  void* gate_sums = nullptr;  ///< (sum_rows, gates · units), in float32 at least.
  int columns = 0;
  int tiles = 0;  ///< Per column.
  /// With 0, one block walks a whole column. Otherwise each tile is a block, which takes its first
  /// value from the tile this far back and the maps of those between.
  int reach = 0;
  int arrays = 0;  ///< In shared memory, with a vector per thread.
};

struct ScanPlan {
  Access access = Access::Scalar;
  int lanes = 0;
  int segments = 0;
  Tiling tiling;
  std::int64_t blocks = 0;
  std::size_t shared_bytes = 0;
  std::size_t lookback_bytes = 0;
  std::int64_t sum_rows = 0;  ///< Each block sums its own steps.
};

ScanPlan plan_scan(const ScanArgs& args, ScanKind kind, int multiprocessors);

}  // namespace torchqrnn::kernels::cuda
