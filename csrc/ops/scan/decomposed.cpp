// The scan in ATen's operators: the rule activates all steps at once, and `recurrence` does the
// rest.
#include "kernels/step.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

/// Lets a rule activate all steps at once.
struct TensorMath {
  using Value = at::Tensor;

  static Value one() { return at::ones({}); }
  static double number(double value) { return value; }
  static Value fma(const Value& a, const auto& b, const auto& c) { return a * b + c; }
  static Value negated_fma(const Value& a, const Value& b, const Value& c) { return c - a * b; }
  static Value tanh(const Value& x) { return x.tanh(); }
  static Value sigmoid(const Value& x) { return x.sigmoid(); }
  static Value sigmoid(const Value& x, const auto& factor) { return (x * factor).sigmoid(); }

  /// The floor keeps its first two derivatives finite.
  static Value sqrt(const Value& x) {
    return x.clamp_min(x.scalar_type() == at::kDouble ? 1e-150 : 1e-20).sqrt();
  }

  static kernels::Complex<Value> half_turns(const Value& x) {
    const Value angle = x * std::numbers::pi;
    return {angle.cos(), angle.sin()};
  }
};

/// Pads the units with a zero, if the last pair lacks its second one.
at::Tensor widened(const at::Tensor& tensor, const c10::SymInt& size) {
  return tensor.sym_size(2) == size
             ? tensor
             : at::constant_pad_nd_symint(tensor, {0, size - tensor.sym_size(2)});
}

/// The recurrence's f and x, with whole cells, and any output gate.
struct Activated {
  at::Tensor f, x, o{};
};

/// `x`, `f` and `mask` have time first.
template <typename R>
Activated activate_all(const SequenceLayout& layout, const ScanInputs& inputs,
                       const ScanOptions& options, const c10::SymInt& units) {
  using Step = kernels::Step<R, TensorMath>;
  const at::Tensor x = zero_padding(layout, inputs.x);
  const c10::SymInt cells = options.rule.cells(units);
  typename Step::Cell raw[R::kGates];
  for (int gate = 0; gate < R::kGates; ++gate) {
    const at::Tensor values =
        R::kPooling ? x.narrow_symint(2, units * gate, units) : (gate == 0 ? x : *inputs.f);
    if constexpr (R::kUnits == 1) {
      raw[gate] = values;
    } else {
      const at::Tensor whole = widened(values, cells * 2);
      raw[gate] = kernels::by_unit<typename Step::Cell>([&](int u) {
        return kernels::is_shared<R>(gate) ? whole.narrow_symint(2, cells * u, cells)
                                           : units_of_pairs(whole, u);
      });
    }
  }
  const at::Tensor everywhere =
      x.new_full({}, options.gate_scale).expand_symint({x.sym_size(0), x.sym_size(1), 1});
  const at::Tensor scale =
      zero_padding(layout, is_given(inputs.mask) ? everywhere * *inputs.mask : everywhere);
  const Step step = Step::activate(
      raw, scale, x.new_full({}, options.forget_sign()),
      R::kTurns && R::kPooling ? turning_constants(units, x) : kernels::Constants<at::Tensor>());
  const auto [f, drive] = step.as_recurrence();
  if constexpr (R::kUnits == 1) {
    return {f, drive, step.gates.o};
  } else {
    return {joined_pairs(f.of[0], f.of[1]), joined_pairs(drive.of[0], drive.of[1])};
  }
}

}  // namespace

kernels::Constants<at::Tensor> turning_constants(const c10::SymInt& units, const at::Tensor& like) {
  const std::int64_t count = units.guard_int(__FILE__, __LINE__);
  return kernels::TurningPooling::constants(
      at::arange(kernels::ceil_div(count, 2), like.options().dtype(at::kLong)), count,
      [&](const at::Tensor& whole) { return whole.to(like.scalar_type()); });
}

ScanOutputs decomposed_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                            const ScanOptions& options, bool keep_checkpoints) {
  const c10::SymInt units = check_scan(layout, inputs, options);
  TORCH_CHECK(!layout.is_ragged(), "the decomposed scan takes no ragged batch");
  const at::ScalarType dtype = inputs.x.scalar_type();
  const auto working = [&](const OptionalTensor& tensor) -> OptionalTensor {
    return is_given(tensor) ? layout.swap(*tensor).to(at::toOpMathType(dtype)) : tensor;
  };
  // The result is always a copy: the caller may change it in place, and the recurrence saves its
  // own.
  const auto finished = [&](const at::Tensor& tensor) {
    return layout.swap(tensor).to(dtype).clone(at::MemoryFormat::Contiguous);
  };
  const at::Tensor x = *working(inputs.x);
  const std::array<c10::SymInt, 3> state_shape{1, layout.sequences(inputs.x), units};
  const at::Tensor first = is_given(inputs.cell) ? inputs.cell->reshape_symint(state_shape)
                                                 : x.new_zeros_symint(state_shape);
  const at::Tensor checkpoints = x.new_zeros_symint(
      {keep_checkpoints ? checkpoint_size(layout, inputs.x, options.rule, units) : 0});

  Activated gates;
  Rules::with(options.rule, [&]<typename R>() {
    gates = activate_all<R>(layout, {.x = x, .f = working(inputs.f), .mask = working(inputs.mask)},
                            options, units);
  });
  at::Tensor cells = recurrence(gates.f, gates.x, widened(first, options.rule.channels(units)),
                                valid_resets(layout), layout.reverse, options.rule.turns);
  cells = cells.sym_size(2) == units ? cells : cells.narrow_symint(2, 0, units);
  if (!options.rule.is_pooling) {
    const std::array<c10::SymInt, 3> none{0, x.sym_size(1), units};
    return {finished(cells), x.new_zeros_symint(none), inputs.x.new_zeros_symint(none),
            checkpoints};
  }
  const at::Tensor output = zero_padding(layout, gates.o.defined() ? gates.o * cells : cells);
  return {finished(output), unless_empty(layout, last_step(layout, cells, first), first),
          last_step(layout, output, x.new_zeros_symint(state_shape)).to(dtype), checkpoints};
}

}  // namespace torchqrnn::ops
