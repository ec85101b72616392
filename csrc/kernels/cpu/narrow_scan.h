// ForgetMult forwards where all channels together fill less than a vector. A row is then too short
// to repay any work per row, so a few channels at a time run through many steps in registers.
#pragma once

#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/block_scan.h"

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {

template <typename Scalar>
struct ScalarMath {
  using Value = Scalar;

  static TORCHQRNN_INLINE Value one() { return 1; }

  static TORCHQRNN_INLINE Value fma(Value a, Value b, Value c) {
#ifdef FP_FAST_FMA
    return std::fma(a, b, c);
#else
    return a * b + c;
#endif
  }

  static TORCHQRNN_INLINE Value negated_fma(Value a, Value b, Value c) { return fma(-a, b, c); }
};

/// Has what `forward_by_time` uses of a BlockScan, for a block of all channels without cuts.
template <typename T, typename R>
class NarrowScan {
 public:
  using Scalar = at::opmath_type<T>;

  static bool suits(const ScanArgs& args) {
    return args.channels() < Vector<T>::size() && !args.has_cuts();
  }

  NarrowScan(const ScanArgs& args, const Block& /*all*/) : args_(args), cells_(args.channels()) {
    if (args.carry_in != nullptr) {
      std::copy_n(static_cast<const Scalar*>(args.carry_in), cells_.size(), cells_.begin());
    }
  }

  std::vector<Scalar>& cells() { return cells_; }

  void forward(std::int64_t begin, std::int64_t end) {
    for (; begin < end; begin += kStepsInCache) {
      const Span steps{begin, std::min(begin + kStepsInCache, end)};
      for (std::int64_t b = 0; b < args_.batch; ++b) {
        for (std::int64_t h = 0; h < args_.units; h += kMostAtOnce) {
          constexpr std::array kRuns{&NarrowScan::run<1>, &NarrowScan::run<2>, &NarrowScan::run<3>,
                                     &NarrowScan::run<kMostAtOnce>};
          (this->*kRuns[std::min<std::int64_t>(args_.units - h, kMostAtOnce) - 1])(steps, b, h);
        }
      }
    }
  }

 private:
  static constexpr std::int64_t kStepsInCache = 128;
  static constexpr int kMostAtOnce = 4;

  template <int Units>
  void run(Span steps, std::int64_t b, std::int64_t h) {
    static_assert(R::kGates == 2);
    const Strided z = args_.gates[0];
    const Strided f = args_.gates[1];
    const Strided output = args_.output;
    auto* const checkpoints = static_cast<Scalar*>(args_.checkpoints);
    const std::int64_t channel = b * args_.units + h;
    Scalar cells[Units];
    std::copy_n(&cells_[channel], Units, &cells[0]);
    for (std::int64_t t = steps.begin; t < steps.end; ++t) {
#pragma GCC unroll 4
      for (int unit = 0; unit < Units; ++unit) {
        if (checkpoints != nullptr && t % kCheckpointSteps == 0) {
          checkpoints[t / kCheckpointSteps * args_.channels() + channel + unit] = cells[unit];
        }
        const Scalar raw[] = {*z.at<T>(t, b, h + unit), *f.at<T>(t, b, h + unit)};
        cells[unit] = Step<R, ScalarMath<Scalar>>::activate(raw, 1, 1, {}).advance(cells[unit]);
        *output.at<T>(t, b, h + unit) = cells[unit];
      }
    }
    std::copy_n(&cells[0], Units, &cells_[channel]);
  }

  const ScanArgs& args_;
  std::vector<Scalar> cells_;
};

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
