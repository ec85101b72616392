// The window and its transpose. A row of threads moves one row of features.
#include <algorithm>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::kernels::cuda {
namespace {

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
  for (std::int64_t h = threadIdx.x * Width; h < args.units; h += blockDim.x * Width) {
    Accumulator<T> sums[Width] = {};
    for (std::int64_t t = target.readers.begin; t < target.readers.end; ++t) {
      const T* terms = args.tap<T>(t, target.b, t - target.t);
      const auto term = Packed<T, Width>::load(terms + h * args.windows.unit, true);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        sums[lane] += term[lane];
      }
    }
    Packed<T, Width>::round(sums).store(target.row.at<T>(0, 0, h), true);
  }
}

template <typename T, int Width>
void launch(const WindowArgs& args, bool backward, cudaStream_t stream) {
  // About four accesses per thread repay its index arithmetic.
  int lanes = 1;
  while (lanes < kMaxThreads && lanes * Width * (lanes < 32 ? 1 : 4) < args.units) {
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
