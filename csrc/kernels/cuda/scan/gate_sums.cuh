// The bias gradient: each block sums its gates' gradients over its own steps, in a fixed order.
#pragma once

#include "kernels/cuda/scan/segment.cuh"
#include "kernels/cuda/scan/tile_scan.cuh"

namespace torchqrnn::kernels::cuda {

template <typename R, typename Scan>
class GateSums {
 public:
  using Vector = typename Scan::Vector;

  __device__ __forceinline__ GateSums(const Scan& scan, const Tiling& tiling)
      : scan_(scan), tiling_(tiling) {
#pragma unroll
    for (int g = 0; wanted() && g < R::kGates; ++g) {
      thread_sum(g) = Vector{};
    }
  }

  template <typename Value, int Width>
  static __device__ __forceinline__ void add_step(Vector& sum, const Value (&grads)[Width],
                                                  bool is_valid) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      sum.of[lane] = is_valid ? sum.of[lane] + grads[lane] : sum.of[lane];
    }
  }

  /// The sums wait in shared memory, since the scan needs every register.
  __device__ __forceinline__ void add_segment(int gate, Vector sum) const {
    if (wanted()) {
      add_step(sum, Vector(thread_sum(gate)).of, true);
      thread_sum(gate) = sum;
    }
  }

  __device__ __forceinline__ void store(const ScanArgs& args,
                                        const Channels<R::kUnits>& channels) const {
    static_assert(R::kGates <= kMinSegments);
    if (!wanted()) {
      return;
    }
    __syncthreads();
    const int gate = threadIdx.y;
    if (gate < R::kGates && channels.exist) {
      Vector sum{};
      for (int segment = 0; segment < blockDim.y; ++segment) {
        add_step(sum, scan_.shared(kFirstSumArray + gate)[segment * blockDim.x + threadIdx.x].of,
                 true);
      }
      const std::int64_t row = scan_.first_tile() * args.batch + channels.b;
      using Value = std::remove_reference_t<decltype(part(sum.of[0], 0))>;
      Value* sums = static_cast<Value*>(tiling_.gate_sums) + row * R::kGates * args.units;
      if constexpr (R::kUnits == 1) {
        *reinterpret_cast<Vector*>(sums + gate * args.units + channels.h) = sum;
      } else {
#pragma unroll
        for (int lane = 0; lane < sizeof sum / sizeof(Value); ++lane) {
          if (const std::int64_t unit = channels.h + lane; unit < args.units) {
            sums[gate_row<R>(gate, unit, args.units)] =
                bias_grad<R>(gate, unit, part(sum.of[lane / 2], lane % 2));
          }
        }
      }
    }
  }

 private:
  __device__ __forceinline__ bool wanted() const {
    return R::kPooling && tiling_.gate_sums != nullptr;
  }
  __device__ __forceinline__ Vector& thread_sum(int gate) const {
    return scan_.shared(kFirstSumArray + gate)[scan_.thread()];
  }

  const Scan& scan_;
  const Tiling& tiling_;
};

}  // namespace torchqrnn::kernels::cuda
