// What surrounds the scan's kernels: checking, allocating and describing the tensors.
#pragma once

#include "ops/scan/scan.h"
#include "ops/sequence/strided.h"

namespace torchqrnn::ops {

enum class ScanPass : std::uint8_t { Forward, Backward, BackwardWithBias };

/// `like` gives the device and the dtype. If asked, the backward
/// of a pooling may return rows whose sum is the bias gradient; otherwise it returns nothing.
using ScanKernel = at::Tensor (*)(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                                  const at::Tensor& like);

/// That of the device.
at::Tensor run_scan_kernel(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                           const at::Tensor& like);
at::Tensor scan_on_cuda(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                        const at::Tensor& like);

void describe_gates(kernels::Strided (&gates)[kernels::kMaxGates], const SequenceLayout& layout,
                    const at::Tensor& x, const OptionalTensor& f, const Rule& rule);

/// Completes `args` with what both directions share, and runs the kernel.
at::Tensor launch_scan(ScanKernel kernel, kernels::ScanArgs& args, const SequenceLayout& layout,
                       const ScanInputs& inputs, const at::Tensor& output,
                       const ScanOptions& options, ScanPass pass);

}  // namespace torchqrnn::ops
