// What every back end's scan does around its kernel: check, allocate and describe the tensors.
#pragma once

#include <torch/library.h>

#include "ops/scan/scan.h"
#include "ops/sequence/strided.h"

namespace torchqrnn::ops {

enum class ScanPass : std::uint8_t { Forward, Backward, BackwardWithBias };

/// `like` gives the device and the dtype. The Meta back end has no kernel. If asked, the backward
/// of a pooling may return rows whose sum is the bias gradient; otherwise it returns nothing.
using ScanKernel = at::Tensor (*)(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                                  const at::Tensor& like);

at::Tensor scan_on_cpu(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                       const at::Tensor& like);
at::Tensor scan_on_cuda(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                        const at::Tensor& like);

void describe_gates(kernels::Strided (&gates)[kernels::kMaxGates], const SequenceLayout& layout,
                    const at::Tensor& x, const OptionalTensor& f, const Rule& rule);

/// Completes `args` with what both directions share, and runs the kernel.
at::Tensor launch_scan(ScanKernel kernel, kernels::ScanArgs& args, const SequenceLayout& layout,
                       const ScanInputs& inputs, const at::Tensor& output,
                       const ScanOptions& options, ScanPass pass);

ScanOutputs run_scan_forward(ScanKernel kernel, const SequenceLayout& layout,
                             const ScanInputs& inputs, const ScanOptions& options,
                             bool keep_checkpoints);

ScanGrads run_scan_backward(ScanKernel kernel, const SequenceLayout& layout,
                            const ScanOutputGrads& grads, const ScanInputs& inputs,
                            const at::Tensor& checkpoints, const ScanOptions& options);

template <ScanKernel Kernel>
struct ScanBackend {
  static ScanOutputs forward(const SequenceLayout& layout, const ScanInputs& inputs,
                             const ScanOptions& options, bool keep_checkpoints) {
    return run_scan_forward(Kernel, layout, inputs, options, keep_checkpoints);
  }

  static ScanGrads backward(const SequenceLayout& layout, const ScanOutputGrads& grads,
                            const ScanInputs& inputs, const at::Tensor& checkpoints,
                            const ScanOptions& options) {
    return run_scan_backward(Kernel, layout, grads, inputs, checkpoints, options);
  }

  static void implement(torch::Library& library) {
    library.impl("_sequence_scan", TORCH_FN(ScanOperator<forward>::kernel));
    library.impl("_sequence_scan_backward", TORCH_FN(ScanBackwardOperator<backward>::kernel));
  }
};

}  // namespace torchqrnn::ops
