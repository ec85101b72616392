// `_sequence_scan`, the one operator behind forget_mult and every pooling.
#pragma once

#include <tuple>

#include "kernels/args.h"
#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

using kernels::Rule;
using kernels::Rules;

struct ScanInputs {
  at::Tensor x;           ///< For pooling, all the gates side by side.
  OptionalTensor f{};     ///< Absent for pooling.
  OptionalTensor cell{};  ///< (B, H) or (1, B, H), in float32 at least.
  OptionalTensor mask{};  ///< Pooling only: false stops a cell for a step.
};

struct ScanOptions {
  Rule rule;
  double gate_scale = 1;
  bool lstm_sign = false;  ///< σ(F) is the share kept.

  double inverse_gate_scale() const { return gate_scale > 0 ? 1 / gate_scale : 0; }
  double forget_sign() const { return lstm_sign ? -1 : 1; }
};

/// Output, last cell, last output and checkpoints. Only pooling fills the middle two.
using ScanOutputs = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

/// The gradients of x, of f (empty for pooling) and of the first cell.
using ScanGrads = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

struct ScanOutputGrads {
  at::Tensor output;
  OptionalTensor last_cell;
  OptionalTensor last_output;
};

/// Calls the operator, asking for checkpoints if a backward pass may follow.
ScanOutputs scan(const SequenceLayout& layout, const ScanInputs& inputs,
                 const ScanOptions& options);
ScanOutputs call_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                      const ScanOptions& options, bool keep_checkpoints);

/// Only a ragged batch needs `inputs.cell`: the other first cells are among the checkpoints.
ScanGrads scan_backward(const SequenceLayout& layout, const ScanOutputGrads& grads,
                        const ScanInputs& inputs, const at::Tensor& checkpoints,
                        const ScanOptions& options);

/// The same result from ATen operators and the recurrence, for whatever the fused backward cannot
/// serve: second derivatives, torch.func and ONNX. Its checkpoints are zeros.
ScanOutputs decomposed_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                            const ScanOptions& options, bool keep_checkpoints);

/// Of each pair, in the dtype of `like`.
kernels::Constants<at::Tensor> turning_constants(const c10::SymInt& units, const at::Tensor& like);

/// Returns the number of units.
c10::SymInt check_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                       const ScanOptions& options);

c10::SymInt checkpoint_size(const SequenceLayout& layout, const at::Tensor& x, const Rule& rule,
                            const c10::SymInt& units);

Rule rule_numbered(std::int64_t number);

/// The operators' flat arguments, handed to `Body` as structs.
template <decltype(&call_scan) Body>
ScanOutputs flat_scan(const SequenceLayout& layout, const at::Tensor& x, const OptionalTensor& f,
                      const OptionalTensor& cell, const OptionalTensor& mask, std::int64_t rule,
                      bool lstm_sign, double gate_scale, bool keep_checkpoints) {
  return Body(layout, {x, f, cell, mask}, {rule_numbered(rule), gate_scale, lstm_sign},
              keep_checkpoints);
}

template <decltype(&scan_backward) Body>
ScanGrads flat_scan_backward(const SequenceLayout& layout, const at::Tensor& grad_output,
                             const OptionalTensor& grad_last_cell,
                             const OptionalTensor& grad_last_output, const at::Tensor& checkpoints,
                             const at::Tensor& x, const OptionalTensor& f,
                             const OptionalTensor& cell, const OptionalTensor& mask,
                             std::int64_t rule, bool lstm_sign, double gate_scale) {
  return Body(layout, {grad_output, grad_last_cell, grad_last_output}, {x, f, cell, mask},
              checkpoints, {rule_numbered(rule), gate_scale, lstm_sign});
}

template <auto Body>
using ScanOperator = WithLayout<flat_scan<Body>>;

template <auto Body>
using ScanBackwardOperator = WithLayout<flat_scan_backward<Body>>;

}  // namespace torchqrnn::ops
