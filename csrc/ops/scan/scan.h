// The scan as operators of its own. `_sequence_scan` is behind forget_mult, the plain route's
// pooling and the composed path.
#pragma once

#include "ops/backend/backend.h"

namespace torchqrnn::ops {

struct ScanInputs {
  at::Tensor x;           ///< For a pooling, all the gates side by side.
  OptionalTensor f{};     ///< A pooling has none.
  OptionalTensor cell{};  ///< (B, H) or (1, B, H), in float32 at least.
  OptionalTensor mask{};  ///< A pooling's zoneout: false stops a cell for a step.
};

struct ScanOptions {
  Rule rule;
  double gate_scale = 1;   ///< Zoneout in eval mode: it multiplies f and i.
  bool lstm_sign = false;  ///< True if σ(F) is the share of the cell that is kept.

  double inverse_gate_scale() const { return gate_scale > 0 ? 1 / gate_scale : 0; }
  double forget_sign() const { return lstm_sign ? -1 : 1; }
};

/// The output, the last cell, the last output and the checkpoints. Only a pooling fills the middle
/// two.
using ScanOutputs = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

/// Calls the operator, and asks for checkpoints if a backward pass may follow.
ScanOutputs scan(const SequenceLayout& layout, const ScanInputs& inputs,
                 const ScanOptions& options);
ScanOutputs call_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                      const ScanOptions& options, bool keep_checkpoints);

/// Computes the same by ATen's operators and `recurrence`, for second derivatives, torch.func and
/// ONNX. Its checkpoints are zeros, and it takes no ragged batch.
ScanOutputs decomposed_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                            const ScanOptions& options, bool keep_checkpoints);

/// Checks the arguments, and returns the number of units.
c10::SymInt check_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                       const ScanOptions& options);
c10::SymInt checkpoint_size(const SequenceLayout& layout, const at::Tensor& x, const Rule& rule,
                            const c10::SymInt& units);
Rule rule_numbered(std::int64_t number);

/// Returns the turning rule's constants for each pair of units, in the dtype of `like`.
kernels::Constants<at::Tensor> turning_constants(const c10::SymInt& units, const at::Tensor& like);

/// Points each of a rule's gates at its part of `x`, or at `x` and `f`.
void describe_gates(kernels::Strided (&gates)[kernels::kMaxGates], const SequenceLayout& layout,
                    const at::Tensor& x, const OptionalTensor& f, const Rule& rule);

/// Adds the layout, the inputs, the output and the options to `args`, which already has the states,
/// and runs the kernel. In backward, `output` is the output's gradient. It returns what
/// `Backend::scan` does, or with `summarizes` what `Backend::summarize` does.
at::Tensor launch_scan(kernels::ScanArgs args, const SequenceLayout& layout,
                       const ScanInputs& inputs, const at::Tensor& output,
                       const ScanOptions& options, ScanPass pass, bool summarizes = false);

// recurrence.cpp has `_reset_recurrence`, to which every transform reduces the scan.

/// Returns the cells c = x + (1 − f)·c. If it `turns`, each pair of units is a complex number, and
/// c = x + f·c.
///
/// `f` and `x` are (T, B, H) and `first` is (1, B, H), all float32 or all float64. `resets` is
/// (T, B), and needs f to lie in [0, 1], or to be no longer than 1.
at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse, bool turns);

/// The first function returns unit 0 or 1 of each pair. The second interleaves those again.
at::Tensor units_of_pairs(const at::Tensor& tensor, int unit);
at::Tensor joined_pairs(const at::Tensor& firsts, const at::Tensor& seconds);

}  // namespace torchqrnn::ops
