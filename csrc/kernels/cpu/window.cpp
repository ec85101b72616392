// The window and its transpose on the CPU, one row of features at a time.
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <vector>

#include "kernels/cpu/element.h"
#include "kernels/cpu/kernels.h"

namespace torchqrnn::kernels::cpu {
namespace {

template <typename T>
void fill_windows(const WindowArgs& args, std::int64_t first_row, std::int64_t end_row) {
  for (std::int64_t row = first_row; row < end_row; ++row) {
    const WindowArgs::Window window = args.window(row);
    for (std::int64_t lag = 0; lag < args.width; ++lag) {
      const Strided source = args.source<T>(window, lag);
      T* target = args.tap<T>(window.t, window.b, lag);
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
    const WindowArgs::Target target = args.target<T>(row);
    if (target.accumulates) {
      std::copy_n(target.row.at<T>(0, 0, 0), args.units, sums.begin());
    } else {
      std::fill(sums.begin(), sums.end(), 0);
    }
    for (std::int64_t t = target.readers.begin; t < target.readers.end; ++t) {
      const T* terms = args.tap<T>(t, target.b, t - target.t);
      for (std::int64_t h = 0; h < args.units; ++h) {
        sums[h] += terms[h * args.windows.unit];
      }
    }
    std::copy(sums.begin(), sums.end(), target.row.at<T>(0, 0, 0));
  }
}

}  // namespace

void window(const WindowArgs& args, Element element, bool backward) {
  constexpr std::int64_t kElementsPerTask = 32768;
  with_element(element, [&]<typename T>() {
    at::parallel_for(0, args.rows(backward), ceil_div(kElementsPerTask, args.units * args.width),
                     [&](std::int64_t begin, std::int64_t end) {
                       (backward ? sum_windows<T> : fill_windows<T>)(args, begin, end);
                     });
  });
}

}  // namespace torchqrnn::kernels::cpu
