// `_sequence_scan` and its backward: their checks, their kernels' arguments, and their autograd
// node.
#include "ops/scan/scan.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace torchqrnn::ops {
namespace {

using kernels::kMaxGates;
using kernels::ScanArgs;
using kernels::Strided;

at::Tensor empty_as(const at::Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return at::empty_symint(shape, like.options().dtype(dtype));
}

/// Treats the batch as one wide sequence where memory allows, so that an odd H wastes no lanes.
void merge_batch(ScanArgs& args) {
  const auto merges = [&](const Strided& array) { return array.batch == args.units * array.unit; };
  if (args.lengths == nullptr && !args.has_cuts() && merges(args.output) && merges(args.mask) &&
      std::all_of(std::begin(args.gates), std::end(args.gates), merges) &&
      std::all_of(std::begin(args.gate_grads), std::end(args.gate_grads), merges)) {
    args.units *= std::exchange(args.batch, 1);
    args.output.batch = args.mask.batch = 0;
    for (int gate = 0; gate < kMaxGates; ++gate) {
      args.gates[gate].batch = args.gate_grads[gate].batch = 0;
    }
  }
}

/// This and the next are the operators below autograd. On the meta device they only allocate.
ScanOutputs scan_kernel(const SequenceLayout& layout, const ScanInputs& inputs,
                        const ScanOptions& options, bool keep_checkpoints) {
  const c10::SymInt units = check_scan(layout, inputs, options);
  const at::Tensor& x = inputs.x;
  const at::ScalarType cell_type = at::toOpMathType(x.scalar_type());
  const std::array<c10::SymInt, 3> state_shape{options.rule.is_pooling ? 1 : 0, layout.sequences(x),
                                               units};
  at::Tensor output = empty_as(x, {x.sym_size(0), x.sym_size(1), units}, x.scalar_type());
  at::Tensor last_cell = empty_as(x, state_shape, cell_type);
  at::Tensor last_output = empty_as(x, state_shape, x.scalar_type());
  at::Tensor checkpoints = empty_as(
      x, {keep_checkpoints ? checkpoint_size(layout, x, options.rule, units) : 0}, cell_type);
  if (!x.is_meta()) {
    const at::Tensor cell = contiguous_if_given(inputs.cell);
    ScanArgs args;
    args.carry_in = args.first_cells = address(cell);
    args.carry_out = address(last_cell);
    args.last_output = address(last_output);
    args.checkpoints = address(checkpoints);
    launch_scan(args, layout, inputs, output, options, ScanPass::Forward);
  }
  return {std::move(output), std::move(last_cell), std::move(last_output), std::move(checkpoints)};
}

/// Returns the gradients of x, of f (empty for a pooling) and of the first cell. Only a ragged
/// batch needs `cell`. Other first cells are among the checkpoints.
std::tuple<at::Tensor, at::Tensor, at::Tensor> scan_backward_kernel(
    const SequenceLayout& layout, const at::Tensor& grad_output,
    const OptionalTensor& grad_last_cell, const OptionalTensor& grad_last_output,
    const at::Tensor& checkpoints, const at::Tensor& x, const OptionalTensor& f,
    const OptionalTensor& cell, const OptionalTensor& mask, std::int64_t rule, bool lstm_sign,
    double gate_scale) {
  const ScanInputs inputs{x, f, cell, mask};
  const ScanOptions options{rule_numbered(rule), gate_scale, lstm_sign};
  const c10::SymInt units = check_scan(layout, inputs, options);
  TORCH_CHECK(options.rule.has_backward, "the ", options.rule.name, " rule has no fused backward");
  const at::ScalarType dtype = x.scalar_type();
  const at::ScalarType cell_type = at::toOpMathType(dtype);
  const std::array<c10::SymInt, 3> state_shape{1, layout.sequences(x), units};
  check_tensor("grad_output", grad_output, {x.sym_size(0), x.sym_size(1), units}, dtype, x);
  check_tensor("checkpoints", checkpoints, {checkpoint_size(layout, x, options.rule, units)},
               cell_type, x);
  if (is_given(grad_last_cell)) {
    check_tensor("grad_last_cell", *grad_last_cell, state_shape, cell_type, x);
  }
  if (is_given(grad_last_output)) {
    TORCH_CHECK(options.rule.is_pooling, "only pooling has a last output");
    check_tensor("grad_last_output", *grad_last_output, state_shape, dtype, x);
  }

  at::Tensor grad_x = empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_f =
      options.rule.is_pooling ? empty_as(x, {0}, dtype) : empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_cell = empty_as(x, state_shape, cell_type);
  if (!x.is_meta()) {
    const at::Tensor dense_cell = contiguous_if_given(cell);
    const at::Tensor dense_cell_grad = contiguous_if_given(grad_last_cell);
    const at::Tensor dense_output_grad = contiguous_if_given(grad_last_output);
    const at::Tensor dense_checkpoints = checkpoints.contiguous();
    ScanArgs args;
    describe_gates(args.gate_grads, layout, grad_x, grad_f, options.rule);
    args.first_cells = address(dense_cell);
    args.carry_in = address(dense_cell_grad);
    args.carry_out = address(grad_cell);
    args.last_output = address(dense_output_grad);
    args.checkpoints = address(dense_checkpoints);
    launch_scan(args, layout, inputs, grad_output, options, ScanPass::Backward);
  }
  return {std::move(grad_x), std::move(grad_f), std::move(grad_cell)};
}

/// Takes the forward operator's flat arguments, and hands them to `Body` as structs.
template <decltype(&call_scan) Body>
ScanOutputs flat_scan(const SequenceLayout& layout, const at::Tensor& x, const OptionalTensor& f,
                      const OptionalTensor& cell, const OptionalTensor& mask, std::int64_t rule,
                      bool lstm_sign, double gate_scale, bool keep_checkpoints) {
  return Body(layout, {x, f, cell, mask}, {rule_numbered(rule), gate_scale, lstm_sign},
              keep_checkpoints);
}

template <auto Body>
using ScanOperator = WithLayout<flat_scan<Body>>;

struct ScanFunction : torch::autograd::Function<ScanFunction> {
  static constexpr bool is_traceable = true;
  static constexpr std::size_t kArguments = 6;

  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const OptionalTensor& f, const OptionalTensor& cell,
                               const OptionalTensor& mask, const SequenceLayout& layout,
                               const ScanOptions& options) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [output, last_cell, last_output, checkpoints] =
        call_scan(layout, {x, f, cell, mask}, options, true);
    // The output is not saved, since callers change it in place.
    const std::array<OptionalTensor, 9> saved{
        x, f, cell, mask, checkpoints, layout.lengths, layout.resets, layout.tokens, layout.bounds};
    context->save_for_backward(c10::fmap(
        saved, [](const OptionalTensor& tensor) { return tensor.value_or(at::Tensor()); }));
    context->saved_data["options"] =
        std::make_tuple(options.rule.number, options.gate_scale, options.lstm_sign,
                        layout.batch_first, layout.reverse);
    context->set_materialize_grads(false);
    return {output, last_cell, last_output, checkpoints};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list tensors = context->get_saved_variables();
    const std::vector<OptionalTensor> saved = c10::fmap(tensors, if_defined);
    const auto fields = context->saved_data["options"].toTupleRef().elements().asArrayRef();
    const ScanInputs inputs{tensors[0], saved[1], saved[2], saved[3]};
    const ScanOptions options{rule_numbered(fields.at(0).toInt()), fields.at(1).toDouble(),
                              fields.at(2).toBool()};
    const SequenceLayout layout{
        saved[5], saved[6], saved[7], saved[8], fields.at(3).toBool(), fields.at(4).toBool()};
    if (!options.rule.is_pooling) {
      grads[1] = grads[2] = at::Tensor();
    }
    const auto decomposed = [&](const variable_list& aliases) {
      const auto [output, last_cell, last_output, checkpoints] = decomposed_scan(
          layout, {aliases[0], aliases[1], aliases[2], inputs.mask}, options, false);
      return variable_list{output, last_cell, last_output};
    };
    // The kernel's gradients cannot be differentiated again, nor transformed.
    variable_list input_grads =
        at::GradMode::is_enabled() || is_transformed({grads[0], grads[1], grads[2]})
            ? recomputed_grads({tensors[0], tensors[1], tensors[2]}, grads, decomposed)
            : kernel_grads(layout, inputs, options, tensors[4], grads);
    input_grads.resize(kArguments);
    return input_grads;
  }

  static variable_list kernel_grads(const SequenceLayout& layout, const ScanInputs& inputs,
                                    const ScanOptions& options, const at::Tensor& checkpoints,
                                    const variable_list& grads) {
    const at::Tensor& x = inputs.x;
    const at::Tensor grad_output =
        grads[0].defined() ? grads[0]
                           : x.new_zeros({}).expand_symint({x.sym_size(0), x.sym_size(1),
                                                            check_scan(layout, inputs, options)});
    auto [grad_x, grad_f, grad_cell] = WithLayout<scan_backward_kernel>::call(
        "torchqrnn::_sequence_scan_backward", layout, grad_output, if_defined(grads[1]),
        if_defined(grads[2]), checkpoints, x, inputs.f,
        layout.is_ragged() ? inputs.cell : std::nullopt, inputs.mask, options.rule.number,
        options.lstm_sign, options.gate_scale);
    return {grad_x, inputs.f ? grad_f : at::Tensor(),
            inputs.cell ? grad_cell.view_symint(inputs.cell->sym_sizes()) : at::Tensor()};
  }
};

ScanOutputs autograd_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                          const ScanOptions& options, bool keep_checkpoints) {
  const bool wants_grad = needs_grad({inputs.x, inputs.f, inputs.cell});
  if (is_transformed({inputs.x, inputs.f, inputs.cell}) ||
      (wants_grad && !options.rule.has_backward)) {
    return decomposed_scan(layout, inputs, options, keep_checkpoints);
  }
  if (!wants_grad) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_scan(layout, inputs, options, keep_checkpoints);
  }
  const variable_list outputs =
      ScanFunction::apply(inputs.x, inputs.f, inputs.cell, inputs.mask, layout, options);
  // A graph traced without gradients does not expect checkpoints, but may still be trained.
  return {outputs[0], outputs[1], outputs[2],
          keep_checkpoints ? outputs[3].detach() : outputs[3].new_empty({0})};
}

}  // namespace

Rule rule_numbered(std::int64_t number) {
  static constexpr auto kRules = Rules::all();
  TORCH_CHECK(number >= 0 && number < std::ssize(kRules), "rule must be in [0, ", kRules.size() - 1,
              "], got ", number);
  return kRules[number];
}

c10::SymInt check_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                       const ScanOptions& options) {
  const at::Tensor& x = inputs.x;
  const Rule& rule = options.rule;
  check_sequence(rule.is_pooling ? "gates" : "x", x);
  check_probability("gate_scale", options.gate_scale);
  layout.check(x);
  TORCH_CHECK(rule.has_kernel(static_cast<int>(x.element_size()), false), "the ", rule.name,
              " rule takes float32 or float64");
  TORCH_CHECK(rule.takes_cuts || !layout.has_resets(), "the ", rule.name, " rule takes no resets");
  c10::SymInt units = x.sym_size(2);
  if (rule.is_pooling) {
    TORCH_CHECK(!is_given(inputs.f), "pooling takes no f: it is one of the gates");
    TORCH_CHECK(units % rule.gates == 0, "gates must have a multiple of ", rule.gates,
                " features, got ", units);
    units = units / rule.gates;
    if (is_given(inputs.mask)) {
      check_tensor("mask", *inputs.mask, {x.sym_size(0), x.sym_size(1), rule.cells(units)},
                   at::kBool, x);
    }
  } else {
    TORCH_CHECK(!layout.has_padding() && !layout.is_ragged() && !is_given(inputs.mask) &&
                    options.gate_scale == 1,
                "only pooling takes lengths, a mask or a gate_scale");
    TORCH_CHECK(rule.channels(units) == units, "x must hold whole pairs, got ", units, " features");
    check_tensor("f", inputs.f.value_or(at::Tensor()), x.sym_sizes(), x.scalar_type(), x);
  }
  if (is_given(inputs.cell)) {
    check_cell("cell", inputs.cell, layout.sequences(x), units, x);
    check_dtype("cell", *inputs.cell, at::toOpMathType(x.scalar_type()));
  }
  return units;
}

c10::SymInt checkpoint_size(const SequenceLayout& layout, const at::Tensor& x, const Rule& rule,
                            const c10::SymInt& units) {
  // The tensor is flat: a dimension that is 1 for some T would make torch.compile specialise.
  return (layout.steps(x) + (kernels::kCheckpointSteps - 1)) / kernels::kCheckpointSteps *
         layout.rows(x) * rule.channels(units);
}

void describe_gates(Strided (&gates)[kMaxGates], const SequenceLayout& layout, const at::Tensor& x,
                    const OptionalTensor& f, const Rule& rule) {
  for (int gate = 0; gate < rule.gates; ++gate) {
    gates[gate] = rule.is_pooling ? strided(x, layout, gate * x.size(2) / rule.gates)
                                  : strided(gate == 0 ? x : *f, layout);
  }
}

at::Tensor launch_scan(ScanArgs args, const SequenceLayout& layout, const ScanInputs& inputs,
                       const at::Tensor& output, const ScanOptions& options, ScanPass pass,
                       bool summarizes) {
  const KernelLayout steps(layout, output);
  static_cast<kernels::Sequences&>(args) = steps.sequences;
  if (args.count() * args.units == 0) {
    return {};
  }
  describe_gates(args.gates, layout, inputs.x, inputs.f, options.rule);
  args.output = strided(output, layout);
  args.mask = strided(inputs.mask.value_or(at::Tensor()), layout);
  args.gate_scale = options.gate_scale;
  args.inverse_gate_scale = options.inverse_gate_scale();
  args.forget_sign = options.forget_sign();
  args.spare = options.rule.channels(args.units) - args.units;
  if (summarizes) {
    return backend_of(output).summarize(args, options.rule, pass, inputs.x);
  }
  if (options.rule.cell_units == 1) {
    merge_batch(args);
  }
  return backend_of(output).scan(args, options.rule, pass, inputs.x);
}

ScanOutputs call_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                      const ScanOptions& options, bool keep_checkpoints) {
  return ScanOperator<scan_kernel>::call("torchqrnn::_sequence_scan", layout, inputs.x, inputs.f,
                                         inputs.cell, inputs.mask, options.rule.number,
                                         options.lstm_sign, options.gate_scale, keep_checkpoints);
}

ScanOutputs scan(const SequenceLayout& layout, const ScanInputs& inputs,
                 const ScanOptions& options) {
  return call_scan(layout, inputs, options, needs_grad({inputs.x, inputs.f, inputs.cell}));
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "_sequence_scan", TORCH_FN(ScanOperator<scan_kernel>::kernel));
  library.impl("_sequence_scan", c10::DispatchKey::Autograd,
               TORCH_FN(ScanOperator<autograd_scan>::kernel));
  library.impl("_sequence_scan", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(ScanOperator<decomposed_scan>::kernel));
  implement_composite(library, "_decomposed_sequence_scan",
                      TORCH_FN(ScanOperator<decomposed_scan>::kernel));
  implement_kernel(library, "_sequence_scan_backward",
                   TORCH_FN(WithLayout<scan_backward_kernel>::kernel));
  library.impl("_sequence_scan_backward", c10::DispatchKey::Autograd,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchqrnn::ops
