#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/modes.h"
#include "ops/common/replay.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The gradients of x, f and the cell through the decomposed scan, so that they have their own.
variable_list differentiable_scan_grads(const SequenceLayout& layout, const ScanInputs& inputs,
                                        const ScanOptions& options, const variable_list& grads) {
  const at::Tensor none;
  return replayed_grads(
      {inputs.x, inputs.f.value_or(none), inputs.cell.value_or(none)}, grads,
      [&](const variable_list& own) {
        const auto [output, last_cell, last_output, checkpoints] = decomposed_scan(
            layout, {own[0], if_defined(own[1]), if_defined(own[2]), inputs.mask}, options, false);
        return variable_list{output, last_cell, last_output};
      });
}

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
    // Not the output: callers change that in place.
    const at::Tensor none;
    variable_list saved{x, f.value_or(none), cell.value_or(none), mask.value_or(none), checkpoints};
    layout.append_to(saved);
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] =
        std::make_tuple(options.rule.number, options.gate_scale, options.lstm_sign,
                        layout.batch_first, layout.reverse);
    context->set_materialize_grads(false);
    return {output, last_cell, last_output, checkpoints};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list saved = context->get_saved_variables();
    const ScanInputs inputs{saved[0], if_defined(saved[1]), if_defined(saved[2]),
                            if_defined(saved[3])};
    const at::IValue& stored = context->saved_data["options"];
    const at::ArrayRef<at::IValue> fields = stored.toTupleRef().elements().asArrayRef();
    const ScanOptions options{rule_numbered(fields.at(0).toInt()), fields.at(1).toDouble(),
                              fields.at(2).toBool()};
    const SequenceLayout layout =
        SequenceLayout::from_end_of(saved, fields.at(3).toBool(), fields.at(4).toBool());
    if (!options.rule.is_pooling) {
      grads[1] = grads[2] = at::Tensor();
    }
    variable_list input_grads =
        at::GradMode::is_enabled() || is_transformed({grads[0], grads[1], grads[2]})
            ? differentiable_scan_grads(layout, inputs, options, grads)
            : fused_grads(layout, inputs, options, saved[4], grads);
    input_grads.resize(kArguments);
    return input_grads;
  }

  static variable_list fused_grads(const SequenceLayout& layout, const ScanInputs& inputs,
                                   const ScanOptions& options, const at::Tensor& checkpoints,
                                   const variable_list& grads) {
    const at::Tensor& x = inputs.x;
    const at::Tensor grad_output =
        grads[0].defined() ? grads[0]
                           : x.new_zeros({}).expand_symint({x.sym_size(0), x.sym_size(1),
                                                            check_scan(layout, inputs, options)});
    auto [grad_x, grad_f, grad_cell] =
        scan_backward(layout, {grad_output, if_defined(grads[1]), if_defined(grads[2])}, inputs,
                      checkpoints, options);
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

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_sequence_scan", TORCH_FN(ScanOperator<autograd_scan>::kernel));
  library.impl("_sequence_scan_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchqrnn::ops
