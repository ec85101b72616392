// A consumer thread's share of a job: two units of two consecutive segments.
#pragma once

#include "kernels/cuda/common/affine.cuh"
#include "kernels/cuda/common/mixed.cuh"
#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// The hardware's tanh is good to 2^-11 of its result, which rounding to bfloat16 hides.
struct BFloat16Math : Math<__nv_bfloat16> {
  static __device__ __forceinline__ float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

/// TF32 has the same 11-bit significand as float16, so float16's cheaper tanh is precise enough.
template <typename T>
using FusedMath = std::conditional_t<std::is_same_v<T, __nv_bfloat16>, BFloat16Math, Math<__half>>;

/// Where a thread's sums lie in a job. Its two units are a pair, if the rule has those.
template <typename R>
__device__ __forceinline__ int column_unit(int u) {
  const int row = group_thread() % 32 / 4;
  return group_thread() / 32 * 16 + (R::kUnits == 2 ? 2 * row + u : row + 8 * u);
}
__device__ __forceinline__ int tile_segment(int s) {
  return threadIdx.x % 4 * 2 + s;
}

template <typename T, typename R, bool HasResets>
class Fragment {
 public:
  using Scalar = T;
  using Memory = Shared<T, R>;
  static constexpr int kSteps = Memory::kSteps;
  /// The thread's runs of steps. Run 2·c + s is its cell c in segment s.
  static constexpr int kRuns = 4 / R::kUnits;
  static constexpr int kValues = 4 * kSteps;
  using Rule = R;
  using Activated = Step<R, FusedMath<T>>;
  using Cell = typename Activated::Cell;

  const LayerArgs& args;
  const Job job;

  __device__ __forceinline__ Fragment(const LayerArgs& layer, const Job& assigned)
      : args(layer), job(assigned) {
    const Segment* segments = Tables(args).segments(direction_of(args, job));
    const int4 both =
        __ldg(reinterpret_cast<const int4*>(segments + job.tile * kTileSegments + tile_segment(0)));
    memcpy(segments_, &both, sizeof both);
    const auto* all = static_cast<const T*>(direction().bias);
#pragma unroll
    for (int i = 0; i < 2 * R::kGates; ++i) {
      biases_[i / 2][i % 2] = Packed<T, 1>::load(all + gate_row<R>(i / 2, unit(i % 2), args.units),
                                                 all != nullptr && exists(i % 2));
    }
    if constexpr (R::kTurns) {
      const auto term = [&](int which) {
        return Reading<T>(direction().terms[which], gate_row<R>(1, unit(1), args.units), exists(1));
      };
      constants_ = constants_of<R, T>(
          unit(0) / 2, args.units, sizeof(T) == 2 ? term(0).value() + term(1).value() : bias(1, 1));
      // This hides where the constants came from. Otherwise the compiler recomputes them at every
      // step, to free their registers.
      asm volatile(""
                   : "+f"(constants_.keep_offset), "+f"(constants_.turn_offset),
                     "+f"(constants_.damping));
    }
  }

  __device__ __forceinline__ const Direction& direction() const {
    return args.directions[direction_of(args, job)];
  }
  __device__ __forceinline__ const std::int32_t* rows() const {
    return Tables(args).rows(direction_of(args, job));
  }
  __device__ __forceinline__ int unit(int u) const {
    return first_unit_of(args, job) + column_unit<R>(u);
  }
  __device__ __forceinline__ bool exists(int u) const { return unit(u) < args.units; }

  __device__ __forceinline__ float bias(int gate, int u) const { return biases_[gate][u][0]; }

  __device__ __forceinline__ int steps(int run) const { return bits(run) >> 16 & 0xFF; }
  __device__ __forceinline__ bool is_reset(int run, int step) const {
    return HasResets && (bits(run) & 1U << step) != 0;
  }
  __device__ __forceinline__ bool is_reset_by(int run, int step) const {
    return HasResets && (bits(run) & ((2U << step) - 1)) != 0;
  }
  __device__ __forceinline__ bool is_reset_from(int run, int step) const {
    return HasResets && (bits(run) & 0xFFFF) >> step != 0;
  }
  __device__ __forceinline__ bool has_end(int run, unsigned end) const {
    return (bits(run) & end << 24) != 0;
  }

  /// Whether a state comes or goes at this end of the run, and where it is in an array of states.
  __device__ __forceinline__ bool has_state(int run, unsigned end) const {
    return has_end(run, end) && sequence(run) >= 0 && exists(run / 2);
  }
  __device__ __forceinline__ std::int64_t state(int run) const {
    return std::int64_t{sequence(run)} * args.units + unit(run / 2);
  }

  /// Whether a cell that exists has all its units.
  __device__ __forceinline__ bool is_whole() const { return R::kUnits == 1 || exists(1); }

  /// The given cell or gradient that enters at this end of the run, or zero.
  __device__ __forceinline__ Cell given(int run, unsigned end) const {
    const float* all = direction().carry_in;
    return all != nullptr && has_state(run, end) ? by_unit<Cell>([&](int u) {
      return u == 0 || is_whole() ? __ldg(all + state(run) + u) : 0;
    })
                                                 : Cell{};
  }

  /// Where unit `u` of a run's step is among the thread's values.
  static __device__ __forceinline__ int index(int run, int step, int u) {
    return 4 * step + run + 2 * u;
  }

  static __device__ __forceinline__ Cell get(const float (&values)[kValues], int run, int step) {
    return by_unit<Cell>([&](int u) { return values[index(run, step, u)]; });
  }

  static __device__ __forceinline__ void set(float (&values)[kValues], int run, int step,
                                             const Cell& cell) {
#pragma unroll
    for (int u = 0; u < R::kUnits; ++u) {
      values[index(run, step, u)] = part(cell, u);
    }
  }

  __device__ __forceinline__ void start_from_biases(typename Memory::Sums& sums) {
#pragma unroll
    for (int i = 0; i < R::kGates * kValues; ++i) {
      sums[i / kValues][i % kValues] = bias(i / kValues, i / 2 % 2);
    }
    hold(sums);
    if (has_stops()) {
      close_stopped_gates(sums);
    }
  }

  /// Backward calls this instead of `start_from_biases`. The gates of single units were closed when
  /// forward saved them.
  __device__ __forceinline__ void find_stopped_pairs() {
    if (R::kUnits == 2 && has_stops()) {
      stopped_ = find_stops()[0];
    }
  }

  /// `gate_of(g, u)` is raw gate g of the cell's unit u.
  template <typename GateOf>
  __device__ __forceinline__ Activated activate(int run, int step, const GateOf& gate_of) const {
    Cell raw[R::kGates];
#pragma unroll
    for (int g = 0; g < R::kGates; ++g) {
      raw[g] = by_unit<Cell>([&](int u) { return gate_of(g, u); });
    }
    const bool is_stopped = R::kUnits == 2 && (stopped_ & 1U << (run * kSteps + step)) != 0;
    return Activated::activate(raw, is_stopped ? 0 : args.gate_scale, args.forget_sign, constants_);
  }

 private:
  // The fields stay packed as they were loaded, since registers are few.
  static_assert(offsetof(Segment, resets) == 4 && offsetof(Segment, steps) == 6 &&
                offsetof(Segment, ends) == 7);
  __device__ __forceinline__ int sequence(int run) const { return segments_[run % 2].x; }
  __device__ __forceinline__ unsigned bits(int run) const { return segments_[run % 2].y; }

  __device__ __forceinline__ bool has_stops() const {
    return direction().mask != nullptr || __any_sync(~0U, steps(0) + steps(1) < 2 * kSteps);
  }

  /// For each cell, returns a bit for each step of both segments that padding or zoneout stops.
  __device__ __forceinline__ std::array<unsigned, 2> find_stops() const {
    const unsigned padding =
        ((1U << kSteps) - (1U << steps(0))) | ((1U << kSteps) - (1U << steps(1))) << kSteps;
    std::array stopped{padding, padding};
    if (direction().mask == nullptr) {
      return stopped;
    }
    const std::int32_t* token_rows = rows() + (job.tile * kTileSegments + tile_segment(0)) * kSteps;
#pragma unroll 8
    for (int token = 0; token < 2 * kSteps; ++token) {
      const int row = __ldg(token_rows + token);
#pragma unroll
      for (int u = 0; u < 2 / R::kUnits; ++u) {
        const std::uint8_t* flag = row_address(direction().mask + unit(u) / R::kUnits, row,
                                               (args.units + R::kUnits - 1) / R::kUnits);
        stopped[u] |= static_cast<unsigned>(load_or_zero<1>(flag, row >= 0 && exists(u)) == 0)
                      << token;
      }
    }
    return stopped;
  }

  /// Zoneout and padding as a bias of −∞, so that the epilogue need not know of them. That would
  /// not stop a turn, so pairs get a scale of zero.
  __device__ __forceinline__ void close_stopped_gates(typename Memory::Sums& sums) {
    const auto stopped = find_stops();
    stopped_ = stopped[0];
#pragma unroll
    for (int i = 0; i < (R::kUnits == 1 ? kValues : 0); ++i) {
      if ((stopped[i / 2 % 2] & 1U << (i % 2 * kSteps + i / 4)) != 0) {
        sums[kForgetGate][i] = -INFINITY * args.forget_sign;
        if constexpr (R::kInputGate != kNoGate) {
          sums[R::kInputGate][i] = -INFINITY;
        }
      }
    }
  }

  int2 segments_[2];
  unsigned stopped_ = 0;
  Packed<T, 1> biases_[R::kGates][2];
  Constants<float> constants_;
};

}  // namespace torchqrnn::kernels::cuda::sm90
