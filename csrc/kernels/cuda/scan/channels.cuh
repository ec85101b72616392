// A thread's channels, and their values at one step.
#pragma once

#include "kernels/args.h"
#include "kernels/cuda/common/packed.cuh"

namespace torchqrnn::kernels::cuda {

/// They all belong to one row.
template <int Units>
struct Channels {
  std::int64_t first;
  std::int64_t b = 0;
  std::int64_t h = 0;
  std::int64_t spare;
  Span span{0, 0};
  bool exist;
  bool is_whole = true;  ///< Whether the first cell has all its units.

  __device__ __forceinline__ Channels(const Sequences& sequences, std::int64_t first_channel)
      : first(first_channel),
        spare(Units > 1 ? sequences.spare : 0),
        exist(first_channel < sequences.channels()) {
    if (exist) {
      b = first / (sequences.units + spare);
      h = first - b * (sequences.units + spare);
      span = sequences.row_span(b);
      is_whole = Units == 1 || h + 1 < sequences.units;
    }
  }

  /// Where they are in an array of states.
  __device__ __forceinline__ std::int64_t state() const { return first - b * spare; }
};

/// Where the second units of pairs are.
struct Seconds {
  bool are_apart;    ///< In a block of their own, rather than each after its first.
  std::int64_t gap;  ///< From the first unit to the second.
  bool exist;
};

/// One step of `Cells` cells, as it is stored. Several cells are aligned; a single pair may not be.
template <typename T, typename Cell, int Cells>
struct CellPack {
  static constexpr int kUnits = sizeof(Cell) / sizeof(Accumulator<T>);
  using Part = Packed<T, Cells>;
  using Whole = Packed<T, Cells * kUnits>;

  Part parts[kUnits];

  static __device__ __forceinline__ bool is_one_run(bool are_apart) {
    return kUnits == 1 || (Cells > 1 && !are_apart);
  }

  template <bool InOrder>
  __device__ __forceinline__ void load(const T* source, const Seconds& seconds, bool wanted) {
    constexpr Load kHow = InOrder ? Load::InOrder : Load::ReadOnly;
    if (is_one_run(seconds.are_apart)) {
      const Whole whole = Whole::template load<kHow>(source, wanted);
      memcpy(parts, &whole, sizeof whole);
    } else {
      parts[0] = Part::template load<kHow>(source, wanted);
      parts[kUnits - 1] = Part::template load<kHow>(source + seconds.gap, wanted && seconds.exist);
    }
  }

  /// One element, in every unit.
  __device__ __forceinline__ void repeat(const T* source, bool wanted) {
    parts[0] = parts[kUnits - 1] = Part::repeat(source, wanted);
  }

  static __device__ __forceinline__ void store(T* target, const Seconds& seconds,
                                               const Cell (&cells)[Cells], bool wanted, bool zero) {
    if (is_one_run(seconds.are_apart)) {
      Accumulator<T> units[Cells * kUnits];
      memcpy(units, cells, sizeof units);
      Whole::round(units).store(target, wanted, zero);
      return;
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Accumulator<T> units[Cells];
#pragma unroll
      for (int lane = 0; lane < Cells; ++lane) {
        units[lane] = part(cells[lane], u);
      }
      Part::round(units).store(target + u * seconds.gap, wanted && (u == 0 || seconds.exist), zero);
    }
  }

  __device__ __forceinline__ Cell get(int lane, bool are_apart = false) const {
    return by_unit<Cell>([&](int u) {
      return kUnits > 1 && is_one_run(are_apart) ? parts[lane % kUnits][u % Cells] : parts[u][lane];
    });
  }

  /// Of an array whose units alternate.
  __device__ __forceinline__ void set(int lane, const Cell& cell) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      const bool alternate = kUnits > 1 && is_one_run(false);
      parts[alternate ? lane % kUnits : u].set(alternate ? u % Cells : lane, part(cell, u));
    }
  }
};

}  // namespace torchqrnn::kernels::cuda
