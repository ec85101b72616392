// The window and its transpose. A row of threads moves one row of features.
#include <algorithm>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::ops::cuda {
namespace {

template <typename T, int Width>
__global__ void window_forward(const __grid_constant__ WindowArgs args) {
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t t = row / args.batch;
  const std::int64_t b = row - t * args.batch;
  if (t >= args.steps) {
    return;
  }
  const Span span = args.span(b);
  for (std::int64_t back = 0; back < args.width; ++back) {
    const Strided source = args.source<T>(span, t, b, back);
    T* target = args.windows.at<T>(t, b, back * args.units);
    for (std::int64_t h = threadIdx.x * Width; h < args.units; h += blockDim.x * Width) {
      Packed<T, Width>::load(source.at<T>(0, 0, h), source.data != nullptr).store(target + h, true);
    }
  }
}

template <typename T, int Width>
__global__ void window_backward(const __grid_constant__ WindowArgs args) {
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t index = row / args.batch;
  const std::int64_t b = row - index * args.batch;
  if (index >= args.steps + args.history_steps()) {
    return;
  }
  const WindowArgs::Target target = args.target<T>(index, b);
  for (std::int64_t h = threadIdx.x * Width; h < args.units; h += blockDim.x * Width) {
    Accumulator<T> sums[Width] = {};
    for (std::int64_t back = 0; back < args.width; ++back) {
      const std::int64_t t = target.first_step + back;
      const auto term = Packed<T, Width>::load(args.windows.at<T>(t, b, back * args.units + h),
                                               target.readers.holds(t));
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
  const std::int64_t rows = (args.steps + (backward ? args.history_steps() : 0)) * args.batch;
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

}  // namespace torchqrnn::ops::cuda
