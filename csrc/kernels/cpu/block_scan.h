// Walks a block of channels through time, one row after another, so that memory is read in long
// runs while the block's cells stay in cache.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "kernels/args.h"
#include "kernels/cpu/vector_math.h"

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {

/// Of a ragged batch, a block holds one sequence.
struct Block {
  std::int64_t first_sequence;
  std::int64_t end_sequence;
  std::int64_t first_unit;
  std::int64_t units;
};

template <typename T, typename R>
class BlockScan {
 public:
  using Scalar = at::opmath_type<T>;
  using Activated = Step<R, Math<Scalar>>;
  using Cell = typename Activated::Cell;
  static constexpr int kUnits = R::kUnits;

  BlockScan(const ScanArgs& args, const Block& block) : args_(args) { start(block); }

  /// Moves on to another block, and reuses the buffers.
  void start(const Block& block) {
    [[maybe_unused]] const bool has_other_units =
        block.first_unit != block_.first_unit || block.units != block_.units;
    block_ = block;
    vectors_per_row_ = ceil_div(block.units, kVectorUnits);
    carries_.resize(vectors_per_row_ * (block.end_sequence - block.first_sequence));
    read_cells(states(args_.carry_in), args_.units, carries_.data());
    if constexpr (kHasConstants) {
      if (has_other_units) {
        find_constants();
      }
    }
  }

  void forward() {
    forward(own_steps().begin, own_steps().end);
    if constexpr (R::kPooling) {
      store_carries(states(args_.carry_out), args_.units);
      store_last_outputs();
    }
  }

  void forward(std::int64_t begin, std::int64_t end) {
    for (std::int64_t t = begin; t < end; ++t) {
      if (args_.checkpoints != nullptr && t % kCheckpointSteps == 0) {
        store_carries(checkpoint(t), args_.units + args_.spare);
      }
      for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
        forward_row(t, b);
      }
    }
  }

  std::vector<Cell>& cells() { return carries_; }

  /// From the last checkpoint to the first: recompute the cells, then send the gradient back.
  void backward() {
    recomputed_.resize(carries_.size());
    linearized_.resize(carries_.size() * kCheckpointSteps);
    const Span steps = own_steps();
    for (std::int64_t end = steps.end; end > steps.begin;) {
      const std::int64_t begin =
          std::max((end - 1) / kCheckpointSteps * kCheckpointSteps, steps.begin);
      const auto saved = [&](std::int64_t t, std::int64_t b) {
        return linearized_.data() + (t - begin) * carries_.size() + slot(b);
      };
      const bool from_state = args_.is_ragged() && begin == steps.begin;
      read_cells(from_state ? states(args_.first_cells) : checkpoint(begin),
                 args_.units + (from_state ? 0 : args_.spare), recomputed_.data());
      for (std::int64_t t = begin; t < end; ++t) {
        for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
          linearize_row(t, b, recomputed_.data() + slot(b), saved(t, b));
        }
      }
      for (std::int64_t t = end - 1; t >= begin; --t) {
        for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
          backward_row(t, b, saved(t, b));
        }
      }
      end = begin;
    }
    store_carries(states(args_.carry_out), args_.units);
  }

 private:
  using Value = Vector<T>;
  static constexpr int kLanes = Value::size();
  static constexpr int kVectorUnits = kLanes * kUnits;
  static constexpr bool kHasConstants = R::kTurns && R::kPooling;

  struct Linearized {
    Cell decay;  ///< As the recurrence operator's f.
    Cell grad;   ///< What the step's own output adds to the cell's gradient.
    typename Activated::Slopes slopes;
  };

  /// The gates of one sequence at one step. A local copy lets the compiler keep it in registers.
  struct GateRow {
    const T* gates[R::kGates];
    std::int64_t strides[R::kGates];
    const std::uint8_t* mask;
    std::int64_t mask_stride;
    Scalar scale;
    Scalar sign;
    std::int64_t gap;
    const Constants<Value>* constants;

    TORCHQRNN_INLINE Activated activate(std::int64_t h, int count) const {
      Cell raw[R::kGates];
#pragma GCC unroll 4
      for (int g = 0; g < R::kGates; ++g) {
        raw[g] = load_cells<Cell>(gates[g] + place_of(g, h) * strides[g], strides[g], count,
                                  is_shared<R>(g) ? gap : 0);
      }
      const bool masked = R::kPooling && mask != nullptr;
      return Activated::activate(
          raw, masked ? masked_scale(h / kUnits, (count + kUnits - 1) / kUnits) : Value(scale),
          Value(sign), kHasConstants ? constants[h / kVectorUnits] : Constants<Value>());
    }

    Value masked_scale(std::int64_t first, int count) const {
      Scalar scales[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        scales[lane] = static_cast<Scalar>(mask[(first + lane) * mask_stride] != 0);
      }
      return Value::loadu(scales) * Value(scale);
    }
  };

  /// Where a cell's first unit has its part of a gate.
  static TORCHQRNN_INLINE std::int64_t place_of(int gate, std::int64_t h) {
    return is_shared<R>(gate) ? h / 2 : h;
  }

  static Cell zeros() {
    return by_unit<Cell>([](int /*u*/) { return Value(0); });
  }

  void find_constants() {
    constants_.resize(vectors_per_row_);
    for_each_vector([&](std::int64_t v, std::int64_t h, int /*count*/) {
      Scalar lanes[3][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto constants = args_.template constants<R, T, Scalar>(block_.first_unit + h +
                                                                      std::int64_t{kUnits} * lane);
        std::tie(lanes[0][lane], lanes[1][lane], lanes[2][lane]) =
            std::tie(constants.keep_offset, constants.turn_offset, constants.damping);
      }
      constants_[v] = {Value::loadu(lanes[0]), Value::loadu(lanes[1]), Value::loadu(lanes[2])};
    });
  }

  TORCHQRNN_INLINE GateRow gate_row(std::int64_t t, std::int64_t b) const {
    GateRow result{};
    for (int g = 0; g < R::kGates; ++g) {
      result.gates[g] = row(args_.gates[g], t, b, g);
      result.strides[g] = args_.gates[g].unit;
    }
    if (args_.mask.data != nullptr) {
      result.mask = args_.mask.template at<std::uint8_t>(place(t), b, block_.first_unit / kUnits);
      result.mask_stride = args_.mask.unit;
    }
    result.scale = static_cast<Scalar>(args_.gate_scale);
    result.sign = static_cast<Scalar>(args_.forget_sign);
    result.gap = ceil_div(args_.units, 2);
    result.constants = constants_.data();
    return result;
  }

  // Only a pooling can be ragged, and a narrow forget_mult would feel the question.
  std::int64_t place(std::int64_t t) const { return R::kPooling ? args_.place(t) : t; }
  Span span_of(std::int64_t b) const { return R::kPooling ? args_.span(b) : Span{0, args_.steps}; }

  Span own_steps() const {
    return args_.is_ragged() ? args_.span(block_.first_sequence) : Span{0, args_.steps};
  }

  void clear_if_reset(Span span, std::int64_t t, std::int64_t b, Cell* cells) const {
    if (R::kTakesCuts && args_.is_reset(span, t, b)) {
      std::fill_n(cells, vectors_per_row_, zeros());
    }
  }

  T* row(const Strided& array, std::int64_t t, std::int64_t b, int gate = 0) const {
    return array.at<T>(place(t), b, place_of(gate, block_.first_unit));
  }

  std::int64_t slot(std::int64_t b) const { return (b - block_.first_sequence) * vectors_per_row_; }
  std::int64_t channel(std::int64_t b) const { return b * args_.units + block_.first_unit; }

  /// The block's first cell in an optional array of states.
  Scalar* states(const void* cells) const {
    auto* first = static_cast<Scalar*>(const_cast<void*>(cells));
    return first != nullptr ? first + channel(block_.first_sequence) : nullptr;
  }

  Scalar* checkpoint(std::int64_t t) const {
    return static_cast<Scalar*>(args_.checkpoints) + t / kCheckpointSteps * args_.channels() +
           (args_.is_ragged() ? 0 : block_.first_sequence) * (args_.units + args_.spare) +
           block_.first_unit;
  }

  /// Calls `function(vector index, unit, units in use)` along a row.
  template <typename Function>
  TORCHQRNN_INLINE void for_each_vector(const Function& function) const {
    const std::int64_t whole = block_.units / kVectorUnits;
    for (std::int64_t v = 0; v < whole; ++v) {
      function(v, v * kVectorUnits, kVectorUnits);
    }
    if (whole < vectors_per_row_) {
      function(whole, whole * kVectorUnits, static_cast<int>(block_.units % kVectorUnits));
    }
  }

  /// No source stands for zeros.
  void read_cells(const Scalar* source, std::int64_t pitch, Cell* cells) const {
    for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
      for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
        const std::int64_t unit = (b - block_.first_sequence) * pitch + h;
        cells[slot(b) + v] =
            source != nullptr ? load_cells<Cell>(source + unit, 1, count) : zeros();
      });
    }
  }

  /// A checkpoint's spare unit gets a zero.
  void store_carries(Scalar* target, std::int64_t pitch) const {
    for (std::int64_t b = block_.first_sequence; target != nullptr && b < block_.end_sequence;
         ++b) {
      for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
        store_cells(target + (b - block_.first_sequence) * pitch + h, carries_[slot(b) + v],
                    pitch > args_.units ? count + count % 2 : count);
      });
    }
  }

  void store_last_outputs() const {
    for (std::int64_t b = block_.first_sequence; b < block_.end_sequence; ++b) {
      T* target = static_cast<T*>(args_.last_output) + channel(b);
      if (const Span span = span_of(b); span.is_empty()) {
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
    const bool one_run =
        channels == args_.batch * args_.units && !(R::kPooling && args_.is_ragged());
    if (channels > 64 * kLine || one_run || t + kStepsAhead >= args_.steps) {
      return;
    }
    const std::int64_t ahead = place(t + kStepsAhead);
    for (std::int64_t h = block_.first_unit; h < block_.first_unit + block_.units; h += kLine) {
      for (int g = 0; g < R::kGates; ++g) {
        const std::int64_t second = is_shared<R>(g) ? h / kLine % 2 * ceil_div(args_.units, 2) : 0;
        __builtin_prefetch(args_.gates[g].template at<T>(ahead, b, place_of(g, h) + second));
      }
      __builtin_prefetch(args_.output.template at<T>(ahead, b, h), 1);
    }
  }

  __attribute__((flatten)) void forward_row(std::int64_t t, std::int64_t b) {
    T* output = row(args_.output, t, b);
    const Span span = span_of(b);
    if (!span.holds(t)) {
      std::fill_n(output, block_.units, T(0));
      return;
    }
    prefetch_ahead(t, b);
    const GateRow gates = gate_row(t, b);
    Cell* cells = carries_.data() + slot(b);
    clear_if_reset(span, t, b, cells);
    for_each_vector([=](std::int64_t v, std::int64_t h, int count) {
      const Activated step = gates.activate(h, count);
      const Cell cell = step.advance(cells[v]);
      cells[v] = cell;
      store_cells(output + h, step.gate_output(cell), count);
    });
  }

  __attribute__((flatten)) void linearize_row(std::int64_t t, std::int64_t b, Cell* cells,
                                              Linearized* saved) const {
    const Span span = span_of(b);
    if (!span.holds(t)) {
      return;
    }
    if (R::kPooling && args_.is_ragged()) {
      prefetch_ahead(t, b);
    }
    clear_if_reset(span, t, b, cells);
    const GateRow gates = gate_row(t, b);
    const T* output_grads = row(args_.output, t, b);
    const std::int64_t stride = args_.output.unit;
    const bool add_last = args_.last_output != nullptr && t == span.end - 1;
    const Value inverse_scale(static_cast<Scalar>(args_.inverse_gate_scale));
    for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
      Cell output_grad = load_cells<Cell>(output_grads + h * stride, stride, count);
      if (add_last) {
        output_grad =
            output_grad +
            load_cells<Cell>(static_cast<const T*>(args_.last_output) + channel(b) + h, 1, count);
      }
      const Activated step = gates.activate(h, count);
      const Cell before = cells[v];
      cells[v] = step.advance(before);
      saved[v] = {step.as_recurrence()[0], step.gate_output(output_grad),
                  step.slopes({before, cells[v], inverse_scale, Value(gates.sign)})};
      if constexpr (R::kOutputGate != kNoGate) {
        saved[v].slopes.of[R::kOutputGate] *= output_grad;
      }
    });
  }

  __attribute__((flatten)) void backward_row(std::int64_t t, std::int64_t b,
                                             const Linearized* saved) {
    T* targets[R::kGates];
    for (int g = 0; g < R::kGates; ++g) {
      targets[g] = row(args_.gate_grads[g], t, b, g);
    }
    const std::int64_t gap = ceil_div(args_.units, 2);
    const auto store_grad = [&](int g, std::int64_t h, const Cell& grad, int count) {
      store_cells(targets[g] + place_of(g, h), grad, count, is_shared<R>(g) ? gap : 0);
    };
    const Span span = span_of(b);
    if (!span.holds(t)) {
      for (int g = 0; g < R::kGates; ++g) {
        for_each_vector([&](std::int64_t /*v*/, std::int64_t h, int count) {
          store_grad(g, h, zeros(), count);
        });
      }
      return;
    }
    Cell* grads = carries_.data() + slot(b);
    for_each_vector([&](std::int64_t v, std::int64_t h, int count) {
      const Cell total = grads[v] + saved[v].grad;
      grads[v] = passed_back(saved[v].decay, total);
#pragma GCC unroll 4
      for (int g = 0; g < R::kGates; ++g) {
        store_grad(g, h, saved[v].slopes.grad(g, g == R::kOutputGate ? unity<Cell>() : total),
                   count);
      }
    });
    clear_if_reset(span, t, b, grads);
  }

  static TORCHQRNN_INLINE Cell passed_back(const Cell& decay, const Cell& grad) {
    if constexpr (R::kTurns) {
      return multiply<Math<Scalar>>(conjugate<Math<Scalar>>(decay), grad);
    } else {
      return by_unit<Cell>([&](int u) {
        return Math<Scalar>::negated_fma(part(decay, u), part(grad, u), part(grad, u));
      });
    }
  }

  const ScanArgs& args_;
  Block block_{};
  std::int64_t vectors_per_row_ = 0;
  std::vector<Cell> carries_;  ///< The cells in forward, their gradients in backward.
  std::vector<Cell> recomputed_;
  std::vector<Linearized> linearized_;
  std::vector<Constants<Value>> constants_;
};

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
