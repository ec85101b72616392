// The window, which is im2col over time, and its transpose for backward.
//
// With a width of 2, the steps [x0, x1, x2] become the rows [x0, h], [x1, x0] and [x2, x1], where h
// is the history or zeros. Backward gathers rather than scatters, so it needs no atomics: the
// gradient of x1 is tap 0 of row 1 plus tap 1 of row 2. A row of threads moves one row of features.
#include <algorithm>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::kernels::cuda {
namespace {

/// About this many accesses per thread repay its index arithmetic.
constexpr int kAtOnce = 4;

template <typename T, int Width>
__global__ void window_forward(const __grid_constant__ WindowArgs args) {
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= args.rows(false)) {
    return;
  }
  const WindowArgs::Window window = args.window(row);
  for (std::int64_t lag = 0; lag < args.width; ++lag) {
    const Strided source = args.source<T>(window, lag);
    T* target = args.tap<T>(window.t, window.b, lag);
    for (std::int64_t h = threadIdx.x * Width; h < args.units; h += blockDim.x * Width) {
      Packed<T, Width>::load(source.at<T>(0, 0, h), source.data != nullptr).store(target + h, true);
    }
  }
}

template <typename T, int Width>
__global__ void window_backward(const __grid_constant__ WindowArgs args) {
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= args.rows(true)) {
    return;
  }
  const WindowArgs::Target target = args.target<T>(row);
  const int hop = blockDim.x * Width;
  for (std::int64_t h = threadIdx.x * Width; h < args.units; h += kAtOnce * hop) {
    Accumulator<T> sums[kAtOnce][Width] = {};
    const auto add = [&](const T* terms, std::int64_t stride) {
      Packed<T, Width> values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        values[i] =
            Packed<T, Width>::load(terms + (h + i * hop) * stride, h + i * hop < args.units);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * Width; ++i) {
        sums[i / Width][i % Width] += values[i / Width][i % Width];
      }
    };
    if (target.accumulates) {
      add(target.row.at<T>(0, 0, 0), target.row.unit);
    }
    for (std::int64_t t = target.readers.begin; t < target.readers.end; ++t) {
      add(args.tap<T>(t, target.b, t - target.t), args.windows.unit);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Packed<T, Width>::round(sums[i]).store(target.row.at<T>(0, 0, h + i * hop),
                                             h + i * hop < args.units);
    }
  }
}

template <typename T, int Width>
void launch(const WindowArgs& args, bool backward, cudaStream_t stream) {
  int lanes = 1;
  while (lanes < kMaxThreads && lanes * Width * (lanes < 8 ? 1 : kAtOnce) < args.units) {
    lanes *= 2;
  }
  const dim3 block(lanes, kMaxThreads / lanes);
  const std::int64_t rows = args.rows(backward);
  if (rows > 0) {
    const auto kernel = backward ? window_backward<T, Width> : window_forward<T, Width>;
    kernel<<<ceil_div(rows, block.y), block, 0, stream>>>(args);
  }
}

}  // namespace

void launch_window(const WindowArgs& args, Element element, bool backward, cudaStream_t stream) {
  with_element(element, [&]<typename T>() {
    constexpr int kWidth = 16 / sizeof(T);
    const auto fits = [](const Strided& array) {
      return is_vectorizable(array, kWidth, sizeof(T));
    };
    if (args.units % kWidth == 0 && fits(args.input) && fits(args.history) && fits(args.windows)) {
      launch<T, kWidth>(args, backward, stream);
    } else {
      launch<T, 1>(args, backward, stream);
    }
  });
}

}  // namespace torchqrnn::kernels::cuda
