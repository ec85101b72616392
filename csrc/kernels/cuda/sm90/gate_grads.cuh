// Writes a thread's gate gradients straight from its registers, and sums them for the biases. Eight
// lanes have neighbouring cells of a token, and L2 joins their pieces into whole lines.
#pragma once

#include "kernels/cuda/sm90/fragment.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

template <typename Work>
class GateGrads {
  using T = typename Work::Scalar;
  using R = typename Work::Rule;

 public:
  __device__ __forceinline__ explicit GateGrads(const Work& work)
      : work_(work),
        first_(static_cast<T*>(work.direction().gate_grads.data)),
        row_bytes_(work.direction().gate_grads.pitch * static_cast<int>(sizeof(T))) {}

  /// Returns the rows of four steps of the thread's segment `s`.
  __device__ __forceinline__ int4 look_up_rows(int s, int first_step) const {
    const int segment = work_.job.tile * kTileSegments + tile_segment(s);
    return __ldg(
        reinterpret_cast<const int4*>(work_.rows() + (segment * Work::kSteps + first_step)));
  }

  /// Takes the gradients of the thread's two units, for the four steps that have these rows.
  __device__ __forceinline__ void store(const int4& rows, const float (&grads)[R::kGates][4][2]) {
    const auto store_all = [&](bool has_odd_units) {
#pragma unroll
      for (int i = 0; i < 4 * R::kGates; ++i) {
        store_token(i / 4, std::array{rows.x, rows.y, rows.z, rows.w}[i % 4], grads[i / 4][i % 4],
                    has_odd_units);
      }
    };
    // One branch for all of them, rather than one each.
    work_.args.units % 2 == 0 ? store_all(false) : store_all(true);
  }

  /// Each tile has a row of sums.
  __device__ __forceinline__ void store_bias_grads() const {
    const Rows& tiles = work_.direction().bias_grads;
#pragma unroll
    for (int i = 0; i < 2 * R::kGates; ++i) {
      float sum = sums_[i / 2][i % 2];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (threadIdx.x % 4 == 0 && work_.exists(i % 2) && tiles.data != nullptr) {
        static_cast<float*>(
            tiles.data)[std::int64_t{work_.job.tile} * tiles.pitch + column(i / 2, i % 2)] =
            bias_grad<R>(i / 2, work_.unit(i % 2), sum);
      }
    }
  }

 private:
  __device__ __forceinline__ int column(int gate, int u) const {
    return gate_row<R>(gate, work_.unit(u), work_.args.units);
  }

  /// Padding gets zeros. With an odd count of units, neighbours are not aligned.
  __device__ __forceinline__ void store_token(int gate, int row, const float (&grads)[2],
                                              bool has_odd_units) {
    float values[] = {row >= 0 ? grads[0] : 0, row >= 0 ? grads[1] : 0};
    sums_[gate][0] += values[0];
    sums_[gate][1] += values[1];
    const auto store_at = [&](int column, const auto& packed, bool exists) {
      packed.store(row_address(first_ + column, row >= 0 ? row : ~row, row_bytes_),
                   exists && row != kNoRow);
    };
    if (is_shared<R>(gate) || has_odd_units) {
      store_at(column(gate, 0), Packed<T, 1>::round({values[0]}), work_.exists(0));
      store_at(column(gate, 1), Packed<T, 1>::round({values[1]}), work_.exists(1));
      return;
    }
    int unit = work_.unit(0);
    if constexpr (R::kUnits == 1) {
      // A thread's units lie eight apart. Two lanes trade one, so that each has neighbours, and
      // eight lanes fill a whole sector even in half precision.
      const bool is_odd = unit % 2 != 0;
      const float traded = __shfl_xor_sync(~0U, is_odd ? values[0] : values[1], 4);
      values[0] = is_odd ? traded : values[0];
      values[1] = is_odd ? values[1] : traded;
      unit = is_odd ? work_.unit(1) - 1 : unit;
    }
    store_at(gate_row<R>(gate, unit, work_.args.units), Packed<T, 2>::round(values),
             unit < work_.args.units);
  }

  const Work& work_;
  T* first_;
  int row_bytes_;
  float sums_[R::kGates][2] = {};
};

}  // namespace torchqrnn::kernels::cuda::sm90
