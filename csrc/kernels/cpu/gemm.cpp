// The CPU's float32 GEMM. Unlike a BLAS, it packs only one operand, and reads the other where it
// lies. So a few tokens do not pay for a copy of the weights.
//
// The packed operand's rows go into the vector lanes, and the other one's elements are broadcast.
// Take 40 tokens and a weight of (1024, 256), with vectors of 16. The tokens are transposed into a
// panel of 256 by 3 vectors. A tile then holds the sums of 8 weight rows and 48 tokens in 24
// registers. For each of the 256 columns it loads 3 vectors, broadcasts 8 weights, and does 24
// multiply-adds. Its sums are transposed back as they are stored. With more tokens than columns, it
// is cheaper to pack the weight instead. With only a few tokens, each sum is a dot product.
//
// No result depends on the number of threads.
#include <ATen/Parallel.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/CPUAllocator.h>

#include "kernels/cpu/kernels.h"

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {
namespace {

using Floats = at::vec::Vectorized<float>;
constexpr int kLanes = Floats::size();

// A tile's sums, a row of the panel and a broadcast must fit in the registers. AVX2 has 16 of them,
// and AVX-512 and NEON have 32.
constexpr int kTileRows = kLanes == 8 ? 4 : 8;
constexpr int kTileVectors = 3;
constexpr int kPanelLanes = kTileVectors * kLanes;

// A block of the packed operand stays in L2, and a strip of the broadcast one in L1.
constexpr std::int64_t kBlockDepth = 512;
constexpr std::int64_t kBlockLanes = 192;
constexpr std::int64_t kStripRows = 16;
constexpr std::int64_t kCopiedRows = 64;

/// The extra cache line keeps a strip's rows from competing for the same sets of the cache.
constexpr std::int64_t kStripPitch = kBlockDepth + 16;

TORCHQRNN_INLINE Floats load(const float* source, std::int64_t count) {
  return count >= kLanes ? Floats::loadu(source) : Floats::loadu(source, count);
}

TORCHQRNN_INLINE void store(float* target, Floats vector, std::int64_t count) {
  count >= kLanes ? vector.store(target) : vector.store(target, count);
}

/// Copies a matrix of any strides into rows that are `pitch` apart.
void copy(const Matrix& source, float* target, std::int64_t pitch) {
  if (source.column_stride == 1) {
    for (std::int64_t row = 0; row < source.rows; ++row) {
      for (std::int64_t column = 0; column < source.columns; column += kLanes) {
        const std::int64_t count = source.columns - column;
        store(target + row * pitch + column, load(source.at<float>(row, column), count), count);
      }
    }
    return;
  }
  for (std::int64_t column = 0; column < source.columns; column += kLanes) {
    for (std::int64_t row = 0; row < source.rows; row += kLanes) {
      const Matrix square = source.part<float>(row, kLanes, column, kLanes);
      float* corner = target + row * pitch + column;
      if (source.row_stride == 1 && square.rows == kLanes && square.columns == kLanes) {
        at::vec::transpose_mxn<float, kLanes, kLanes>(square.at<float>(0, 0), source.column_stride,
                                                      corner, pitch);
        continue;
      }
      for (std::int64_t r = 0; r < square.rows; ++r) {
        for (std::int64_t c = 0; c < square.columns; ++c) {
          corner[r * pitch + c] = *square.at<float>(r, c);
        }
      }
    }
  }
}

/// A part of the output, and what is added to the sums that are stored there.
struct Target {
  Matrix output;
  const float* addend = nullptr;   ///< Optional: the bias, or the output itself.
  std::int64_t addend_stride = 0;  ///< It is 0 for a bias.

  Target part(std::int64_t row, std::int64_t rows, std::int64_t column,
              std::int64_t columns) const {
    return {output.part<float>(row, rows, column, columns),
            addend != nullptr ? addend + row * addend_stride + column : nullptr, addend_stride};
  }

  Target accumulating() const { return {output, output.at<float>(0, 0), output.row_stride}; }

  /// Stores up to `count` sums from this place on.
  TORCHQRNN_INLINE void put(std::int64_t row, std::int64_t column, Floats sums,
                            std::int64_t count) const {
    if (addend != nullptr) {
      sums += load(addend + row * addend_stride + column, count);
    }
    store(static_cast<float*>(output.data) + row * output.row_stride + column, sums, count);
  }
};

/// Multiplies up to `kTileRows` contiguous rows by a panel.
template <int Vectors>
C10_NOINLINE void multiply_tile(const Matrix& broadcast, const Floats* panel, const Target& place) {
  const float* rows[kTileRows];
  Floats sums[kTileRows][Vectors];
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    // Rows beyond the last repeat it, and their sums are not stored.
    rows[row] = broadcast.at<float>(std::min<std::int64_t>(row, broadcast.rows - 1), 0);
#pragma GCC unroll 3
    for (Floats& sum : sums[row]) {
      sum = Floats(0);
    }
  }
  for (std::int64_t k = 0; k < broadcast.columns; ++k, panel += Vectors) {
#pragma GCC unroll 8
    for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = at::vec::fmadd(Floats(rows[row][k]), panel[v], sums[row][v]);
      }
    }
  }
  // A vector store may alias anything, so the compiler would reload what is not a local copy.
  const Target target = place;
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      if (row < target.output.rows) {
        target.put(row, v * kLanes, sums[row][v],
                   v + 1 < Vectors ? kLanes : target.output.columns - v * kLanes);
      }
    }
  }
}

/// Multiplies a strip by each panel of a packed block, which has a lane for each target column.
void multiply_strip(const Matrix& strip, const Floats* block, const Target& target) {
  constexpr std::array kTiles{multiply_tile<1>, multiply_tile<2>, multiply_tile<3>};
  for (std::int64_t lane = 0; lane < target.output.columns; lane += kPanelLanes) {
    for (std::int64_t row = 0; row < strip.rows; row += kTileRows) {
      const Target tile = target.part(row, kTileRows, lane, kPanelLanes);
      kTiles[(tile.output.columns - 1) / kLanes](
          strip.part<float>(row, kTileRows, 0, strip.columns),
          block + lane / kLanes * strip.columns, tile);
    }
  }
}

/// Lays a block out as panels of (depth, lanes). The lanes beyond its rows get zeros, since stale
/// denormal numbers there would be slow.
void pack(const Matrix& source, Floats* block) {
  for (std::int64_t lane = 0; lane < source.rows; lane += kPanelLanes) {
    const Matrix panel = source.part<float>(lane, kPanelLanes, 0, source.columns).transposed();
    const std::int64_t vectors = ceil_div(panel.columns, kLanes);
    Floats* target = block + lane / kLanes * source.columns;
    for (std::int64_t k = 0; panel.columns % kLanes != 0 && k < panel.rows; ++k) {
      target[(k + 1) * vectors - 1] = Floats(0);
    }
    copy(panel, reinterpret_cast<float*>(target), vectors * kLanes);
  }
}

struct Scratch {
  Floats block[kBlockDepth * kBlockLanes / kLanes];
  alignas(Floats) float strips[kCopiedRows * kStripPitch];
  alignas(Floats) float sums[kStripRows * kBlockLanes];
  alignas(Floats) float transposed_sums[kBlockLanes * kStripRows];
};

/// Returns where a block's part from depth `k` on lies, in vectors, if all its parts are kept.
std::int64_t packed_offset(const Matrix& block, std::int64_t k) {
  return k * ceil_div(block.rows, kLanes);
}

/// Multiplies by an operand of at most `kBlockLanes` rows. Those are the target's columns, or with
/// `transposes` its rows. If the operand has been packed already, `kept` points to that.
void multiply_block(const Matrix& broadcast, const Matrix& packed, const Floats* kept,
                    Target target, bool transposes) {
  thread_local const auto scratch = std::make_unique<Scratch>();
  for (std::int64_t k = 0; k < packed.columns; k += kBlockDepth, target = target.accumulating()) {
    const Floats* block = kept != nullptr ? kept + packed_offset(packed, k) : scratch->block;
    if (kept == nullptr) {
      pack(packed.part<float>(0, packed.rows, k, kBlockDepth), scratch->block);
    }
    // A strided operand is copied several strips at a time, so that it is read in longer runs.
    const std::int64_t rows = broadcast.column_stride == 1 ? kStripRows : kCopiedRows;
    for (std::int64_t row = 0; row < broadcast.rows; row += rows) {
      Matrix strip = broadcast.part<float>(row, rows, k, kBlockDepth);
      if (strip.column_stride != 1) {
        copy(strip, scratch->strips, kStripPitch);
        strip = {scratch->strips, strip.rows, strip.columns, kStripPitch};
      }
      if (!transposes) {
        multiply_strip(strip, block, target.part(row, strip.rows, 0, packed.rows));
        continue;
      }
      Matrix sums{scratch->sums, strip.rows, ceil_div(packed.rows, kLanes) * kLanes, kBlockLanes};
      multiply_strip(strip, block, {sums});
      sums.rows = kStripRows;
      copy(sums.transposed(), scratch->transposed_sums, kStripRows);
      const Target columns = target.part(0, packed.rows, row, strip.rows);
      for (std::int64_t lane = 0; lane < packed.rows; ++lane) {
        for (std::int64_t column = 0; column < strip.rows; column += kLanes) {
          columns.put(lane, column,
                      Floats::loadu(scratch->transposed_sums + lane * kStripRows + column),
                      strip.rows - column);
        }
      }
    }
  }
}

/// Up to this many tokens, a panel would hold too few sums to keep the multipliers busy.
constexpr int kMostDotTokens = 8;
constexpr int kDotTokens = 4;
constexpr std::int64_t kPrefetchedElements = 512;

/// Multiplies `Tokens` contiguous rows by up to `Rows` others, with the depth in the lanes.
template <int Tokens, int Rows>
void dot_tile(const Matrix& left, const Matrix& right, const Target& target) {
  // Reading the weight is all that takes time here, and its rows are too short for the hardware to
  // see a stream in them.
  const std::int64_t ahead =
      Rows * right.row_stride * ceil_div(kPrefetchedElements, Rows * right.columns);
  const float* rows[Rows];
  Floats sums[Tokens][Rows];
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    rows[row] = right.at<float>(std::min<std::int64_t>(row, right.rows - 1), 0);
#pragma GCC unroll 4
    for (int token = 0; token < Tokens; ++token) {
      sums[token][row] = Floats(0);
    }
  }
  const auto add = [&](std::int64_t k, std::int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const Floats weights = load(rows[row] + k, count);
      __builtin_prefetch(rows[row] + k + ahead);
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token) {
        const float* inputs = left.at<float>(token, 0) + k;
        sums[token][row] = at::vec::fmadd(load(inputs, count), weights, sums[token][row]);
      }
    }
  };
  std::int64_t k = 0;
  for (; k + kLanes <= left.columns; k += kLanes) {
    add(k, kLanes);
  }
  if (k < left.columns) {
    add(k, left.columns - k);
  }
#pragma GCC unroll 4
  for (int token = 0; token < Tokens; ++token) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const float sum = at::vec::vec_reduce_all<float>(std::plus<Floats>(), sums[token][row]);
      if (row < right.rows) {
        *target.output.at<float>(token, row) =
            target.addend != nullptr ? sum + target.addend[token * target.addend_stride + row]
                                     : sum;
      }
    }
  }
}

template <int Rows>
void multiply_by_dots(const Matrix& left, const Matrix& right, const Target& target) {
  constexpr std::array kTiles{dot_tile<1, Rows>, dot_tile<2, Rows>, dot_tile<3, Rows>,
                              dot_tile<4, Rows>};
  for (std::int64_t row = 0; row < right.rows; row += Rows) {
    for (std::int64_t token = 0; token < left.rows; token += kDotTokens) {
      const Matrix tokens = left.part<float>(token, kDotTokens, 0, left.columns);
      kTiles[tokens.rows - 1](tokens, right.part<float>(row, Rows, 0, right.columns),
                              target.part(token, kDotTokens, row, Rows));
    }
  }
}

std::int64_t useful_threads(const GemmArgs& args) {
  constexpr std::int64_t kMultiplicationsWorthAThread = 1 << 19;
  // Up to about this many tokens, reading the weight takes longer than multiplying by it.
  constexpr std::int64_t kFreeTokens = 8;
  const std::int64_t work =
      std::max(args.left.rows, kFreeTokens) * args.right.rows * args.right.columns;
  return std::clamp<std::int64_t>(work / kMultiplicationsWorthAThread, 1,
                                  at::in_parallel_region() ? 1 : at::get_num_threads());
}

}  // namespace

c10::DataPtr pack_weight(const Matrix& weight) {
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(ceil_div(weight.rows, kLanes) *
                                                         weight.columns * sizeof(Floats));
  const auto pack_blocks = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t lane = begin * kBlockLanes; lane < end * kBlockLanes; lane += kBlockLanes) {
      const Matrix block = weight.part<float>(lane, kBlockLanes, 0, weight.columns);
      Floats* target = static_cast<Floats*>(memory.get()) + lane / kLanes * weight.columns;
      for (std::int64_t k = 0; k < block.columns; k += kBlockDepth) {
        pack(block.part<float>(0, block.rows, k, kBlockDepth), target + packed_offset(block, k));
      }
    }
  };
  at::parallel_for(0, ceil_div(weight.rows, kBlockLanes), 1, pack_blocks);
  return memory;
}

void gemm(const GemmArgs& args) {
  const std::int64_t depth = args.left.columns;
  const auto* kept = static_cast<const Floats*>(args.packed_right);
  const Target with_bias{args.output, static_cast<const float*>(args.bias)};
  const Target whole = args.accumulates ? with_bias.accumulating() : with_bias;
  const bool may_pack_left =
      kept == nullptr && args.left.column_stride == 1 && args.right.column_stride == 1;
  const bool takes_dots = may_pack_left && args.left.rows <= kMostDotTokens;
  const bool transposes = takes_dots || (may_pack_left && args.left.rows < depth);
  const Matrix& packed = transposes ? args.left : args.right;
  const Matrix& broadcast = transposes ? args.right : args.left;

  // A task is a block of the packed operand and a share of the other. Each thread gets as many.
  const std::int64_t threads = useful_threads(args);
  const std::int64_t blocks = ceil_div(packed.rows, kBlockLanes);
  const std::int64_t share = ceil_div(broadcast.rows, threads * kStripRows) * kStripRows;
  const std::int64_t tasks = blocks * ceil_div(broadcast.rows, share);
  at::parallel_for(0, tasks, ceil_div(tasks, threads), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t lane = task % blocks * kBlockLanes;
      const std::int64_t row = task / blocks * share;
      const Matrix block = packed.part<float>(lane, kBlockLanes, 0, depth);
      const Matrix rows = broadcast.part<float>(row, share, 0, depth);
      const Target target = transposes ? whole.part(lane, block.rows, row, share)
                                       : whole.part(row, share, lane, block.rows);
      if (takes_dots) {
        // One or two tokens leave registers for more rows, whose sums do not wait for each other.
        constexpr std::array kByRows{multiply_by_dots<4>, multiply_by_dots<kTileRows / 2>};
        kByRows[block.rows <= 2 ? 0 : 1](block, rows, target);
      } else {
        multiply_block(rows, block, kept != nullptr ? kept + lane / kLanes * depth : nullptr,
                       target, transposes);
      }
    }
  });
}

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
