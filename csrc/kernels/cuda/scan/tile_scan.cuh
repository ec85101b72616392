// Carries a value through the segments of a tile, and from tile to tile.
//
// A segment's effect on the value is the affine map c ↦ decay·c + gain. Every thread puts its
// segment's map in shared memory; one thread per cell then walks the maps in order.
#pragma once

#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/common/lookback_slot.cuh"
#include "kernels/cuda/scan/channels.cuh"
#include "kernels/cuda/scan/launch_plan.h"

namespace torchqrnn::kernels::cuda {

/// A `Value` is a cell of `Units` units, and each thread has `Width` of them.
template <typename Value, int Units, int Width, bool Backward, Cuts C>
class TileScan {
 public:
  using Vector = Lanes<Value, Width>;
  using Map = Affine<Value, C != Cuts::None>;

  __device__ __forceinline__ TileScan(const ScanArgs& args, const Tiling& tiling)
      : args_(args), tiling_(tiling) {
    // Blocks start in the order of their index, so whatever a block waits for is under way.
    first_tile_ = chained() ? blockIdx.x / tiling.columns : 0;
    column_ = blockIdx.x - first_tile_ * tiling.columns;
    carry_ = first_carry();
  }

  /// This block's tiles, numbered in the order in which the value passes through them.
  __device__ __forceinline__ int first_tile() const { return first_tile_; }
  __device__ __forceinline__ int end_tile() const {
    return chained() ? first_tile_ + 1 : tiling_.tiles;
  }

  /// The first of the channels whose steps this thread computes.
  __device__ __forceinline__ std::int64_t first_channel() const {
    return cell(threadIdx.x * Width) * Units;
  }

  /// Shared arrays with one vector per thread. The first two hold the maps.
  __device__ __forceinline__ Vector* shared(int array) const {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<Vector*>(memory) + array * blockDim.x * blockDim.y;
  }

  __device__ __forceinline__ int thread() const { return threadIdx.y * blockDim.x + threadIdx.x; }

  __device__ __forceinline__ void put(Vector decay, const Vector& gain, bool is_cut) const {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      decay.of[lane] = is_cut ? Map::forgetting() : decay.of[lane];
    }
    shared(0)[thread()] = decay;
    shared(1)[thread()] = gain;
    __syncthreads();
  }

  /// After `put`: the value that enters this thread's segment.
  __device__ __forceinline__ Vector entering(int tile) {
    if (chained()) {
      receive_carry(tile);
    }
    if (owns_cell()) {
      for_each_map([&](Value decay, Value gain, Value& entering) {
        entering = carry_;
        carry_ = Map::apply(decay, gain, carry_);
      });
    }
    __syncthreads();
    return shared(1)[thread()];
  }

  /// Stores the value that leaves the last tile. Padding keeps a finite value but turns an infinite
  /// one into NaN, so an empty sequence hands on what it was given.
  __device__ __forceinline__ void store_carry() const {
    if (owns_cell() && carries_state() && end_tile() == tiling_.tiles) {
      const bool is_empty =
          (args_.lengths != nullptr || args_.steps == 0) && thread_channels().span.is_empty();
      store_cell(own_state(args_.carry_out), is_empty ? first_carry() : carry_,
                 thread_channels().is_whole);
    }
  }

 private:
  enum Kind { kDecay, kGain, kLeaving };

  /// A ragged batch's states come and go inside the segments instead.
  __device__ __forceinline__ bool carries_state() const {
    return C != Cuts::Any || !args_.is_ragged();
  }

  __device__ __forceinline__ Value first_carry() const {
    const bool given = owns_cell() && carries_state() && args_.carry_in != nullptr;
    return given ? load_cell<Value>(own_state(args_.carry_in), thread_channels().is_whole)
                 : Value{};
  }

  /// Of the cell that this thread walks.
  __device__ __forceinline__ Channels<Units> thread_channels() const {
    return {args_, cell(thread()) * Units};
  }

  __device__ __forceinline__ auto* own_state(const void* states) const {
    using Unit = std::remove_cvref_t<decltype(part(carry_, 0))>;
    return static_cast<Unit*>(const_cast<void*>(states)) + thread_channels().state();
  }

  __device__ __forceinline__ bool chained() const { return tiling_.reach > 0; }
  __device__ __forceinline__ int width() const { return blockDim.x * Width; }

  __device__ __forceinline__ std::int64_t cells() const {
    return static_cast<std::uint64_t>(args_.channels()) / Units;
  }

  __device__ __forceinline__ std::int64_t cell(int within) const {
    return static_cast<std::int64_t>(column_) * width() + within;
  }

  __device__ __forceinline__ bool owns_cell() const {
    return thread() < width() && cell(thread()) < cells();
  }

  /// Walks this thread's cell through the segments. The whole block waits for the walk, so it
  /// reads several maps before it needs the first.
  template <typename Function>
  __device__ __forceinline__ void for_each_map(const Function& function) const {
    const int stride = Backward ? -width() : width();
    const int first = thread() + (Backward ? (blockDim.y - 1) * width() : 0);
    const Value* decays = shared(0)->of + first;
    Value* gains = shared(1)->of + first;
#pragma unroll 1
    for (int left = blockDim.y; left > 0; left -= kMinSegments) {
      Value decay[kMinSegments];
      Value gain[kMinSegments];
#pragma unroll
      for (int i = 0; i < kMinSegments; ++i) {
        decay[i] = decays[i * stride];
        gain[i] = gains[i * stride];
      }
#pragma unroll
      for (int i = 0; i < kMinSegments; ++i) {
        function(decay[i], gain[i], gains[i * stride]);
      }
      decays += kMinSegments * stride;
      gains += kMinSegments * stride;
    }
  }

  __device__ __forceinline__ LookbackSlot<Value>& slot(int tile, Kind kind, int within) const {
    const std::int64_t row = static_cast<std::int64_t>(tile) * kSlotsPerTile + kind;
    return static_cast<LookbackSlot<Value>*>(tiling_.lookback)[row * cells() + cell(within)];
  }

  /// Takes the value that left the tile `reach` back, and the maps of the tiles since. The pattern
  /// is fixed, unlike a look-back that stops at the first finished tile, so results repeat.
  __device__ __forceinline__ void receive_carry(int tile) {
    Value tile_decay = unity<Value>();
    Value tile_gain{};
    if (owns_cell()) {
      for_each_map([&](Value decay, Value gain, Value& /*entering*/) {
        tile_gain = Map::apply(decay, gain, tile_gain);
        tile_decay = Map::chain(tile_decay, decay);
      });
      slot(tile, kDecay, thread()).post(tile_decay);
      slot(tile, kGain, thread()).post(tile_gain);
    }

    const int count = min(tile, tiling_.reach);
    const bool from_start = tile < tiling_.reach;
    Value* decays = shared(tiling_.arrays)->of;
    Value* gains = decays + tiling_.reach * width();
    const int within = thread() & (width() - 1);
    if (cell(within) < cells()) {
      for (int row = thread() / width(); row < count; row += blockDim.y / Width) {
        const bool leaving = row == 0 && !from_start;
        LookbackSlot<Value>& decay_slot = slot(tile - count + row, kDecay, within);
        LookbackSlot<Value>& gain_slot =
            slot(tile - count + row, leaving ? kLeaving : kGain, within);
        Value decay;
        Value gain;
        while (!(decay_slot.read(decay) & gain_slot.read(gain))) {
        }
        decays[row * width() + within] = decay;
        gains[row * width() + within] = gain;
      }
    }
    __syncthreads();

    if (owns_cell()) {
      if (!from_start) {
        carry_ = gains[thread()];
      }
#pragma unroll 2
      for (int row = from_start ? 0 : 1; row < count; ++row) {
        carry_ =
            Map::apply(decays[row * width() + thread()], gains[row * width() + thread()], carry_);
      }
      slot(tile, kLeaving, thread()).post(Map::apply(tile_decay, tile_gain, carry_));
    }
  }

  const ScanArgs& args_;
  const Tiling& tiling_;
  int first_tile_;
  int column_;
  Value carry_;
};

}  // namespace torchqrnn::kernels::cuda
