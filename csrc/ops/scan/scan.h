// `_scan`, the one operator behind forget_mult and every pooling.
#pragma once

#include <tuple>

#include "kernels/args.h"
#include "ops/common/checks.h"

namespace torchqrnn::ops {

struct ScanInputs {
  at::Tensor x;            ///< For pooling, all the gates side by side.
  OptionalTensor f;        ///< Absent for pooling.
  OptionalTensor cell;     ///< (B, H) or (1, B, H), in float32 at least.
  OptionalTensor lengths;  ///< Pooling only.
  OptionalTensor mask;     ///< Pooling only: false stops a unit for a step.
};

struct ScanOptions {
  Rule rule = Rule::ForgetMult;
  bool reverse = false;
  bool batch_first = false;
  double gate_scale = 1;
  bool lstm_sign = false;  ///< σ(F) is the share kept.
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
ScanOutputs scan(const ScanInputs& inputs, const ScanOptions& options);
ScanOutputs scan(const ScanInputs& inputs, const ScanOptions& options, bool keep_checkpoints);

ScanGrads scan_backward(const ScanOutputGrads& grads, const ScanInputs& inputs,
                        const at::Tensor& checkpoints, const ScanOptions& options);

/// The same result from ATen operators and `_recurrence`, for whatever the fused backward cannot
/// serve: second derivatives, torch.func and ONNX. Its checkpoints are zeros.
ScanOutputs decomposed_scan(const ScanInputs& inputs, const ScanOptions& options,
                            bool keep_checkpoints);

/// Returns the number of units.
c10::SymInt check_scan(const ScanInputs& inputs, const ScanOptions& options);

c10::SymInt checkpoint_size(const ScanInputs& inputs, const ScanOptions& options);

Rule checked_rule(std::int64_t rule);

/// The operator's flat arguments, handed to `Body` as structs.
template <ScanOutputs (*Body)(const ScanInputs&, const ScanOptions&, bool)>
ScanOutputs scan_operator(const at::Tensor& x, const OptionalTensor& f, const OptionalTensor& cell,
                          const OptionalTensor& lengths, const OptionalTensor& mask,
                          std::int64_t rule, bool reverse, bool batch_first, double gate_scale,
                          bool lstm_sign, bool keep_checkpoints) {
  return Body({x, f, cell, lengths, mask},
              {checked_rule(rule), reverse, batch_first, gate_scale, lstm_sign}, keep_checkpoints);
}

}  // namespace torchqrnn::ops
