// The window and its transpose on the CPU, one row of features at a time.
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "kernels/cpu/element.h"
#include "ops/window/backend.h"

namespace torchqrnn::ops::cpu {
namespace {

template <typename T>
void fill_windows(const WindowArgs& args, std::int64_t first_row, std::int64_t end_row) {
  for (std::int64_t row = first_row; row < end_row; ++row) {
    const std::int64_t t = row / args.batch;
    const std::int64_t b = row % args.batch;
    for (std::int64_t back = 0; back < args.width; ++back) {
      const Strided source = args.source<T>(args.span(b), t, b, back);
      T* target = args.windows.at<T>(t, b, back * args.units);
      if (source.data == nullptr) {
        std::fill_n(target, args.units, T(0));
      } else if (source.unit == 1) {
        std::copy_n(source.at<T>(0, 0, 0), args.units, target);
      } else {
        for (std::int64_t h = 0; h < args.units; ++h) {
          target[h] = *source.at<T>(0, 0, h);
        }
      }
    }
  }
}

template <typename T>
void sum_windows(const WindowArgs& args, std::int64_t first_row, std::int64_t end_row) {
  std::vector<at::opmath_type<T>> sums(args.units);
  for (std::int64_t row = first_row; row < end_row; ++row) {
    const std::int64_t b = row % args.batch;
    const WindowArgs::Target target = args.target<T>(row / args.batch, b);
    std::fill(sums.begin(), sums.end(), 0);
    for (std::int64_t back = 0; back < args.width; ++back) {
      if (target.readers.holds(target.first_step + back)) {
        const T* terms = args.windows.at<T>(target.first_step + back, b, back * args.units);
        for (std::int64_t h = 0; h < args.units; ++h) {
          sums[h] += terms[h * args.windows.unit];
        }
      }
    }
    std::copy(sums.begin(), sums.end(), target.row.at<T>(0, 0, 0));
  }
}

void run_window(const WindowArgs& args, bool backward, const at::Tensor& like) {
  constexpr std::int64_t kElementsPerTask = 32768;
  const std::int64_t rows = (args.steps + (backward ? args.history_steps() : 0)) * args.batch;
  with_element(element_of(like), [&]<typename T>() {
    at::parallel_for(0, rows, ceil_div(kElementsPerTask, args.units * args.width),
                     [&](std::int64_t begin, std::int64_t end) {
                       (backward ? sum_windows<T> : fill_windows<T>)(args, begin, end);
                     });
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  register_window<run_window>(library);
}

}  // namespace torchqrnn::ops::cpu
