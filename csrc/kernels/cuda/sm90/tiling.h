// How the fused layer cuts up its work.
//
// Each sequence is cut into segments, in the order of its scan, and all segments are numbered end
// to end. A tile is eight of them. A job is one tile for one column: 64 units of one direction.
#pragma once

#include <cstddef>
#include <limits>
#include <numeric>

#include "kernels/args.h"
#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda::sm90 {

inline constexpr int kMaxDirections = 2;
inline constexpr int kTileSegments = 8;
inline constexpr int kColumnUnits = 64;

/// The blocks of a cluster take two tiles of one column, and share each load of its weights.
inline constexpr int kClusterBlocks = 2;

/// This many columns go through all their tiles before the next start, so their weights stay in L2.
inline constexpr int kPanelColumns = 16;

/// Shared memory holds matrices as lines of this many bytes.
inline constexpr int kLineBytes = 128;

/// The sizes of something that the gates read: the layer's input, or a first stage's cells.
struct Window {
  int features = 0;
  int taps = 0;

  /// Each tap starts a new line of the GEMM's depth.
  int lines(std::int64_t element_bytes) const {
    return taps * static_cast<int>(ceil_div(features * element_bytes, kLineBytes));
  }
};

/// A thread's 192 accumulators hold every gate of two segments for two units.
TORCHQRNN_INLINE constexpr int segment_steps(int gates) {
  return gates > 3 ? 12 : 16;
}

/// Padding comes after a sequence's steps. A segment of nothing else opens and closes by itself.
struct alignas(8) Segment {
  std::int32_t sequence;  ///< Negative if no state comes or goes here.
  std::uint16_t resets;   ///< A bit for each step that starts from zero.
  std::uint8_t steps;     ///< Those that are not padding.
  std::uint8_t ends;

  static constexpr std::uint8_t kOpens = 1;
  static constexpr std::uint8_t kCloses = 2;
};

/// In the tables of rows: nothing is read or written.
inline constexpr std::int32_t kNoRow = std::numeric_limits<std::int32_t>::min();

struct Job {
  int tile;  ///< Negative when the work is done.
  int column;
};

struct Tiling {
  int steps = 0;              ///< Of a segment.
  int sequence_segments = 0;  ///< 0 for a ragged batch.
  int tiles = 0;
  int stream_tiles = 0;  ///< A stream is a run of tiles that needs no other's cells.
  int taps = 0;          ///< How many taps the tables list source rows for.
  int directions = 0;
  int direction_columns = 0;
  int unused = 0;  ///< Kernel arguments hold no uninitialised padding.

  /// Sequence s of a ragged batch starts at this segment, which leaves room for any lengths.
  TORCHQRNN_INLINE std::int64_t first_segment(std::int64_t first_token, std::int64_t s) const {
    return first_token / steps + s;
  }

  TORCHQRNN_INLINE int columns() const { return directions * direction_columns; }
  TORCHQRNN_INLINE int pairs() const { return (tiles + 1) / kClusterBlocks; }
  TORCHQRNN_INLINE int tickets() const { return pairs() * columns(); }

  /// With an empty one, if the last pair needs it.
  TORCHQRNN_INLINE int paired_tiles() const { return pairs() * kClusterBlocks; }
  TORCHQRNN_INLINE int segments() const { return paired_tiles() * kTileSegments; }
  TORCHQRNN_INLINE int tokens() const { return segments() * steps; }

  /// The streams are interleaved, so that a tile's predecessor is long done when it needs its
  /// cells.
  TORCHQRNN_INLINE int tile_at(unsigned position) const {
    const unsigned whole = static_cast<unsigned>(tiles) / stream_tiles;
    const unsigned rest = tiles - whole * stream_tiles;
    const bool early = position < rest * (whole + 1);
    const unsigned streams = early ? whole + 1 : whole;
    const unsigned slot = early ? position : position - rest;
    return static_cast<int>(slot % streams * stream_tiles + slot / streams);
  }

  /// A job waits only for jobs with a lower ticket, or for a lower rank of its own ticket.
  TORCHQRNN_INLINE Job job(unsigned ticket, unsigned rank, bool backward) const {
    if (ticket >= static_cast<unsigned>(tickets())) {
      return {-1, 0};
    }
    const unsigned first_column = ticket / (pairs() * kPanelColumns) * kPanelColumns;
    const unsigned left = columns() - first_column;
    const unsigned width = left < kPanelColumns ? left : kPanelColumns;
    const unsigned within = ticket - first_column * pairs();
    const int position = static_cast<int>(within / width * kClusterBlocks + rank);
    return {position < tiles ? tile_at(backward ? tiles - 1 - position : position) : tiles,
            static_cast<int>(first_column + within % width)};
  }

  /// A launch's progress, in words: the last ticket drawn, and then the look-back slots.
  static constexpr int kLookback = 4;
  int progress_words() const { return kLookback + paired_tiles() * columns() * kColumnUnits; }

  /// The tables, in words: the segments, and then the rows.
  TORCHQRNN_INLINE int rows_word() const { return 2 * directions * segments(); }
  int table_words() const { return rows_word() + directions * (taps + 1) * tokens(); }
};

/// `Size` may be symbolic.
template <typename Size>
Size count_segments(const Size& steps, const Size& sequences, bool is_ragged, int gates) {
  const int length = segment_steps(gates);
  return is_ragged ? steps / length + sequences : (steps + (length - 1)) / length * sequences;
}

/// The memory that a job saves for backward: a cell for each segment and unit, and half a float for
/// each gate.
TORCHQRNN_INLINE constexpr int saved_floats(int gates) {
  return kTileSegments * kColumnUnits * (1 + segment_steps(gates) * gates / 2);
}

/// The same for all the jobs of one direction.
template <typename Size>
Size count_saved_floats(const Size& steps, const Size& sequences, bool is_ragged, int gates,
                        std::int64_t units) {
  constexpr int kSegments = kClusterBlocks * kTileSegments;
  return (count_segments(steps, sequences, is_ragged, gates) + (kSegments - 1)) / kSegments *
         (kClusterBlocks * ceil_div(units, kColumnUnits) * saved_floats(gates));
}

/// Its `tiles` is 0 if the batch is empty, or too large for 32-bit indices.
inline Tiling tile_layer(const BatchSizes& batch, std::int64_t units, int gates, std::int64_t taps,
                         int directions) {
  Tiling tiling{.steps = segment_steps(gates), .directions = directions};
  const std::int64_t per_sequence = batch.is_ragged ? 0 : ceil_div(batch.steps, tiling.steps);
  const std::int64_t tiles =
      ceil_div(count_segments(batch.steps, batch.sequences, batch.is_ragged, gates), kTileSegments);
  const std::int64_t columns = ceil_div(units, kColumnUnits);
  const std::int64_t tile_words =
      directions * (columns * kColumnUnits + kTileSegments * (2 + (taps + 1) * tiling.steps));
  if (tiles * columns == 0 || tiles + 2 > std::numeric_limits<int>::max() / tile_words) {
    return tiling;
  }
  tiling.sequence_segments = static_cast<int>(per_sequence);
  tiling.tiles = static_cast<int>(tiles);
  tiling.stream_tiles = static_cast<int>(
      batch.is_ragged ? tiles : per_sequence / std::gcd(per_sequence, kTileSegments));
  tiling.taps = static_cast<int>(taps);
  tiling.direction_columns = static_cast<int>(columns);
  return tiling;
}

}  // namespace torchqrnn::kernels::cuda::sm90
