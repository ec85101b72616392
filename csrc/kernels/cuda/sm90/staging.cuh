// A consumer's (tokens, units) buffer in shared memory. A thread's sums run along time and rows run
// along units, so results are transposed here and reach memory as whole lines.
#pragma once

#include "kernels/cuda/sm90/fragment.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// What a thread moves when its warp group copies a tile's lines: a chunk of half a segment.
template <int Steps>
struct CopyShare {
  static constexpr int kRows = Steps / 2;

  int chunk = group_thread() % kLineChunks;
  int segment = group_thread() / kLineChunks % kTileSegments;
  int first_step = group_thread() / (kLineChunks * kTileSegments) * kRows;

  __device__ __forceinline__ void look_up(const std::int32_t* table, int tile,
                                          int (&rows)[kRows]) const {
    constexpr int kWidth = kRows % 4 == 0 ? 4 : 2;
    const std::int32_t* entries = table + ((tile * kTileSegments + segment) * Steps + first_step);
#pragma unroll
    for (int i = 0; i < kRows / kWidth; ++i) {
      const auto vector = load_or_zero<4 * kWidth>(entries + i * kWidth, true);
      memcpy(&rows[i * kWidth], &vector, sizeof vector);
    }
  }

  __device__ __forceinline__ uint4& in(TokenLines<Steps>& lines, int row) const {
    return lines.at(segment, first_step + row, chunk);
  }
};

template <typename Work>
class Staging {
 public:
  using Memory = typename Work::Memory;
  using T = typename Work::Scalar;
  using R = typename Work::Rule;

  using Share = CopyShare<Memory::kSteps>;

  struct ThreadRows {
    int of[Share::kRows];
  };

  __device__ __forceinline__ explicit Staging(const Work& work) : work_(work) {}

  /// For `store` and `begin_load`. It takes as long as a trip to L2, so ask early.
  __device__ __forceinline__ ThreadRows look_up_rows() const {
    ThreadRows rows;
    Share().look_up(work_.rows(), work_.job.tile, rows.of);
    return rows;
  }

  /// Among the threads of this consumer.
  __device__ __forceinline__ void sync() const {
    sync_named<kGroupThreads>(kStagingBarrier + consumer());
  }

  /// The first unit of one of the thread's own cells.
  __device__ __forceinline__ T& at(int run, int step) const {
    return element(tile_segment(run % 2), step, column_unit<R>(run / 2));
  }

  __device__ __forceinline__ typename Work::Cell get(int run, int step) const {
    const auto units = reinterpret_cast<const Lanes<T, R::kUnits>&>(at(run, step));
    return load_cell<typename Work::Cell>(units.of, true);
  }

  __device__ __forceinline__ void put(const float (&values)[Work::kValues]) const {
    if constexpr (R::kUnits == 2) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const auto pair = Packed<T, 2>::round(
            {values[Work::index(i % 2, i / 2, 0)], values[Work::index(i % 2, i / 2, 1)]});
        Bits<sizeof pair> bits;
        memcpy(&bits, &pair, sizeof pair);
        reinterpret_cast<decltype(bits)&>(at(i % 2, i / 2)) = bits;
      }
    } else if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < Work::kValues; ++i) {
        element(tile_segment(i % 2), i / 4, column_unit<R>(i / 2 % 2)) = values[i];
      }
    } else {
      const int lane = threadIdx.x % 32;
      const int warp = group_thread() / 32;
      const int chunk = warp * 2 + lane / 8 % 2;
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] =
              Packed<T, 2>::round_pair(values[4 * step + 2 * i], values[4 * step + 2 * i + 1]);
        }
        store_transposed(&lines(0).at(lane % 8, step + lane / 16, chunk), pairs);
      }
    }
  }

  /// After `put` and `sync`: writes the job's units of the array. Padding gets zeros.
  __device__ __forceinline__ void store(const Rows& array, const ThreadRows& rows) const {
    copy(
        array, rows,
        [](uint4& chunk, T* place, int row, bool exists) {
          const uint4 value = chunk;
          store_if<kChunkBytes>(place, value, exists && row >= 0);
          store_if<kChunkBytes>(place, {}, exists && row < 0);
        },
        [](T& value, T* place, int row, bool exists) {
          if (exists) {
            *place = row >= 0 ? value : T(0.0F);
          }
        });
  }

  /// Starts to read them, with zeros for padding. `finish_load` ends it.
  __device__ __forceinline__ void begin_load(const Rows& array, const ThreadRows& rows) const {
    copy(
        array, rows,
        [](uint4& chunk, T* place, int row, bool exists) {
          copy_or_zero(&chunk, place, exists && row >= 0);
        },
        [](T& value, T* place, int row, bool exists) {
          value = exists && row >= 0 ? __ldg(place) : T(0.0F);
        });
  }

  __device__ __forceinline__ void finish_load() const {
    wait_for_copies();
    sync();
  }

 private:
  static constexpr int kSteps = Memory::kSteps;
  static constexpr int kChunk = Memory::kChunkElements;

  static __device__ __forceinline__ int consumer() { return threadIdx.x / kGroupThreads; }
  static __device__ __forceinline__ TokenLines<kSteps>& lines(int line) {
    return Memory::get().staging[consumer()][line];
  }

  static __device__ __forceinline__ T& element(int segment, int step, unsigned unit) {
    uint4& chunk = lines(unit / Memory::kLineElements)
                       .at(segment, step, unit % Memory::kLineElements / kChunk);
    return reinterpret_cast<T*>(&chunk)[unit % kChunk];
  }

  /// Pairs each chunk with its place in the array, or each element where rows are not aligned.
  template <typename ByChunk, typename ByElement>
  __device__ __forceinline__ void copy(const Rows& array, const ThreadRows& thread_rows,
                                       const ByChunk& by_chunk, const ByElement& by_element) const {
    const int first_unit = first_unit_of(work_.args, work_.job);
    const int units = work_.args.units - first_unit;
    T* const first = static_cast<T*>(array.data) + first_unit;
    const auto place = [&](int row, int unit) {
      return row_address(first + unit, row >= 0 ? row : ~row, array.pitch * sizeof(T));
    };
    if (array.is_aligned != 0) {
      const Share share;
      const auto& rows = thread_rows.of;
#pragma unroll
      for (int i = 0; i < share.kRows; ++i) {
#pragma unroll
        for (int line = 0; line < Memory::kUnitLines; ++line) {
          const int unit = line * Memory::kLineElements + share.chunk * kChunk;
          by_chunk(share.in(lines(line), i), place(rows[i], unit), rows[i],
                   rows[i] != kNoRow && unit < units);
        }
      }
    } else {
      const int unit = group_thread() % kColumnUnits;
#pragma unroll 8
      for (unsigned token = group_thread() / kColumnUnits; token < Memory::kTokens;
           token += kGroupThreads / kColumnUnits) {
        const int row = __ldg(work_.rows() + work_.job.tile * Memory::kTokens + token);
        by_element(element(token / kSteps, token % kSteps, unit), place(row, unit), row,
                   row != kNoRow && unit < units);
      }
    }
  }

  const Work& work_;
};

}  // namespace torchqrnn::kernels::cuda::sm90
