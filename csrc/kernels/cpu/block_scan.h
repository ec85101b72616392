// Walks a block of channels through time, one row after another, so that memory is read in long
// runs while the block's cells stay in cache.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cpu/vector_math.h"

namespace torchqrnn::ops::cpu::CPU_CAPABILITY {

struct Block {
  std::int64_t first_sequence;
  std::int64_t end_sequence;
  std::int64_t first_unit;
  std::int64_t units;
};

template <typename T, Rule R>
class BlockScan {
 public:
  BlockScan(const ScanArgs& args, const Block& block)
      : args_(args),
        block_(block),
        vectors_per_row_(ceil_div(block.units, kLanes)),
        carries_(vectors_per_row_ * (block.end_sequence - block.first_sequence), Value(0)) {
    if (args.carry_in != nullptr) {
      load_cells(static_cast<const Scalar*>(args.carry_in), carries_.data());
    }
  }

  void forward(std::int64_t begin, std::int64_t end) {
    for (std::int64_t t = begin; t < end; ++t) {
      if (args_.checkpoints != nullptr && t % kCheckpointSteps == 0) {
        store_carries(checkpoint(t));
      }
      for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
        forward_row(t, b);
      }
    }
  }

  void store_last_state() const {
    if constexpr (is_pooling(R)) {
      store_carries(static_cast<Scalar*>(args_.carry_out));
      store_last_outputs();
    }
  }

  std::vector<Vector<T>>& cells() { return carries_; }

  /// From the last checkpoint to the first: recompute the cells, then send the gradient back.
  void backward() {
    std::vector<Value> cells(carries_.size());
    std::vector<Linearized> steps(carries_.size() * kCheckpointSteps);
    for (std::int64_t end = args_.steps; end > 0;) {
      const std::int64_t begin = (end - 1) / kCheckpointSteps * kCheckpointSteps;
      const auto saved = [&](std::int64_t t, std::int64_t b) {
        return steps.data() + (t - begin) * cells.size() + slot(b);
      };
      load_cells(checkpoint(begin), cells.data());
      for (std::int64_t t = begin; t < end; ++t) {
        for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
          linearize_row(t, b, cells.data() + slot(b), saved(t, b));
        }
      }
      for (std::int64_t t = end - 1; t >= begin; --t) {
        for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
          backward_row(t, b, saved(t, b));
        }
      }
      end = begin;
    }
    store_carries(static_cast<Scalar*>(args_.carry_out));
  }

 private:
  using Scalar = at::opmath_type<T>;
  using Value = Vector<T>;
  using Gates = Step<R, Math<Scalar>>;
  static constexpr int kLanes = Value::size();
  static constexpr int kOutputGate = 2;

  struct Linearized {
    Value f;
    Value grad;  ///< What the step's own output adds to the cell's gradient.
    Value slopes[Gates::kGates];
  };

  /// The gates of one sequence at one step. A local copy lets the compiler keep it in registers.
  struct GateRow {
    const T* gates[Gates::kGates];
    std::int64_t strides[Gates::kGates];
    const std::uint8_t* mask;
    std::int64_t mask_stride;
    Scalar scale;
    Scalar sign;

    TORCHQRNN_INLINE Gates activate(std::int64_t h, int count) const {
      Value raw[Gates::kGates];
#pragma GCC unroll 4
      for (int g = 0; g < Gates::kGates; ++g) {
        raw[g] = load(gates[g] + h * strides[g], strides[g], count);
      }
      const bool masked = is_pooling(R) && mask != nullptr;
      return Gates::activate(raw, masked ? masked_scale(h, count) : Value(scale), Value(sign));
    }

    Value masked_scale(std::int64_t h, int count) const {
      Scalar scales[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        scales[lane] = static_cast<Scalar>(mask[(h + lane) * mask_stride] != 0);
      }
      return Value::loadu(scales) * Value(scale);
    }
  };

  TORCHQRNN_INLINE GateRow gate_row(std::int64_t t, std::int64_t b) const {
    GateRow result{};
    for (int g = 0; g < Gates::kGates; ++g) {
      result.gates[g] = row(args_.gates[g], t, b);
      result.strides[g] = args_.gates[g].unit;
    }
    if (args_.mask.data != nullptr) {
      result.mask = args_.mask.template at<std::uint8_t>(t, b, block_.first_unit);
      result.mask_stride = args_.mask.unit;
    }
    result.scale = static_cast<Scalar>(args_.gate_scale);
    result.sign = static_cast<Scalar>(args_.forget_sign);
    return result;
  }

  T* row(const Strided& array, std::int64_t t, std::int64_t b) const {
    return array.at<T>(t, b, block_.first_unit);
  }

  std::int64_t slot(std::int64_t b) const { return (b - block_.first_sequence) * vectors_per_row_; }
  std::int64_t channel(std::int64_t b) const { return b * args_.units + block_.first_unit; }

  Scalar* checkpoint(std::int64_t t) const {
    return static_cast<Scalar*>(args_.checkpoints) + t / kCheckpointSteps * args_.channels();
  }

  /// Calls `function(vector index, unit, lanes in use)` along a row.
  template <typename Function>
  TORCHQRNN_INLINE void for_each_vector(const Function& function) const {
    const std::int64_t whole = block_.units / kLanes;
    for (std::int64_t v = 0; v < whole; ++v) {
      function(v, v * kLanes, kLanes);
    }
    if (whole < vectors_per_row_) {
      function(whole, whole * kLanes, static_cast<int>(block_.units % kLanes));
    }
  }

  void load_cells(const Scalar* source, Value* cells) const {
    for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
      for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
        cells[slot(b) + v] = load(source + channel(b) + h, 1, count);
      });
    }
  }

  void store_carries(Scalar* target) const {
    for (std::int64_t b = block_.first_sequence; target != nullptr && b < block_.end_sequence;
         ++b) {
      for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
        store(target + channel(b) + h, carries_[slot(b) + v], count);
      });
    }
  }

  void store_last_outputs() const {
    for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
      T* target = static_cast<T*>(args_.last_output) + channel(b);
      if (const Span span = args_.span(b); span.is_empty()) {
        std::fill_n(target, block_.units, T(0));
      } else {
        std::copy_n(row(args_.output, span.end - 1, b), block_.units, target);
      }
    }
  }

  /// The hardware follows a run of memory, but not short pieces of rows that lie far apart.
  void prefetch_ahead(std::int64_t t, std::int64_t b) const {
    constexpr std::int64_t kStepsAhead = 3;
    constexpr std::int64_t kLine = 64 / sizeof(T);
    const std::int64_t channels = block_.units * (block_.end_sequence - block_.first_sequence);
    if (channels > 64 * kLine || channels == args_.channels() || t + kStepsAhead >= args_.steps) {
      return;
    }
    for (std::int64_t h = 0; h < block_.units; h += kLine) {
      for (int g = 0; g < Gates::kGates; ++g) {
        __builtin_prefetch(row(args_.gates[g], t + kStepsAhead, b) + h * args_.gates[g].unit);
      }
      __builtin_prefetch(row(args_.output, t + kStepsAhead, b) + h, 1);
    }
  }

  __attribute__((flatten)) void forward_row(std::int64_t t, std::int64_t b) {
    T* output = row(args_.output, t, b);
    if (!args_.span(b).holds(t)) {
      std::fill_n(output, block_.units, T(0));
      return;
    }
    prefetch_ahead(t, b);
    const GateRow gates = gate_row(t, b);
    Value* cells = carries_.data() + slot(b);
    for_each_vector([=](std::int64_t v, std::int64_t h, int count) {
      const Gates step = gates.activate(h, count);
      const Value cell = step.advance(cells[v]);
      cells[v] = cell;
      store(output + h, step.gate_output(cell), count);
    });
  }

  __attribute__((flatten)) void linearize_row(std::int64_t t, std::int64_t b, Value* cells,
                                              Linearized* saved) const {
    const Span span = args_.span(b);
    if (!span.holds(t)) {
      return;
    }
    const GateRow gates = gate_row(t, b);
    const T* output_grads = row(args_.output, t, b);
    const std::int64_t stride = args_.output.unit;
    const bool add_last = args_.last_output != nullptr && t == span.end - 1;
    const Value inverse_scale(static_cast<Scalar>(args_.inverse_gate_scale));
    for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
      Value output_grad = load(output_grads + h * stride, stride, count);
      if (add_last) {
        output_grad += load(static_cast<const T*>(args_.last_output) + channel(b) + h, 1, count);
      }
      const Gates step = gates.activate(h, count);
      const Value before = cells[v];
      cells[v] = step.advance(before);
      const auto slopes = step.slopes(before, cells[v], inverse_scale, Value(gates.sign));
      saved[v].f = step.f;
      saved[v].grad = step.gate_output(output_grad);
      for (int g = 0; g < Gates::kGates; ++g) {
        saved[v].slopes[g] = g == kOutputGate ? slopes.of[g] * output_grad : slopes.of[g];
      }
    });
  }

  __attribute__((flatten)) void backward_row(std::int64_t t, std::int64_t b,
                                             const Linearized* saved) {
    T* targets[Gates::kGates];
    for (int g = 0; g < Gates::kGates; ++g) {
      targets[g] = row(args_.gate_grads[g], t, b);
    }
    if (!args_.span(b).holds(t)) {
      for (T* target : targets) {
        std::fill_n(target, block_.units, T(0));
      }
      return;
    }
    Value* grads = carries_.data() + slot(b);
    for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
      const Value total = grads[v] + saved[v].grad;
      grads[v] = Math<Scalar>::negated_fma(saved[v].f, total, total);
      for (int g = 0; g < Gates::kGates; ++g) {
        const Value slope = saved[v].slopes[g];
        store(targets[g] + h, g == kOutputGate ? slope : slope * total, count);
      }
    });
  }

  const ScanArgs& args_;
  Block block_;
  std::int64_t vectors_per_row_;
  std::vector<Value> carries_;  ///< The cells in forward, their gradients in backward.
};

}  // namespace torchqrnn::ops::cpu::CPU_CAPABILITY
