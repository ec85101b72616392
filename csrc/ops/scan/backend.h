// What every back end's scan does around its kernel: check, allocate and describe the tensors.
#pragma once

#include <torch/library.h>

#include "ops/scan/scan.h"
#include "ops/sequence/strided.h"

namespace torchqrnn::ops {

/// `like` gives the device and the dtype. The Meta back end has no kernel.
using ScanKernel = void (*)(const ScanArgs& args, Rule rule, bool backward, const at::Tensor& like);

ScanOutputs run_scan_forward(const ScanInputs& inputs, const ScanOptions& options,
                             bool keep_checkpoints, ScanKernel kernel);

ScanGrads run_scan_backward(const ScanOutputGrads& grads, const ScanInputs& inputs,
                            const at::Tensor& checkpoints, const ScanOptions& options,
                            ScanKernel kernel);

template <ScanKernel Kernel>
ScanOutputs backend_scan(const ScanInputs& inputs, const ScanOptions& options,
                         bool keep_checkpoints) {
  return run_scan_forward(inputs, options, keep_checkpoints, Kernel);
}

template <ScanKernel Kernel>
ScanGrads backend_scan_backward(const at::Tensor& grad_output, const OptionalTensor& grad_last_cell,
                                const OptionalTensor& grad_last_output,
                                const at::Tensor& checkpoints, const at::Tensor& x,
                                const OptionalTensor& f, const OptionalTensor& lengths,
                                const OptionalTensor& mask, std::int64_t rule, bool reverse,
                                bool batch_first, double gate_scale, bool lstm_sign) {
  return run_scan_backward(
      {grad_output, grad_last_cell, grad_last_output}, {x, f, std::nullopt, lengths, mask},
      checkpoints, {checked_rule(rule), reverse, batch_first, gate_scale, lstm_sign}, Kernel);
}

template <ScanKernel Kernel>
void register_scan(torch::Library& library) {
  library.impl("_scan", TORCH_FN(scan_operator<backend_scan<Kernel>>));
  library.impl("_scan_backward", TORCH_FN(backend_scan_backward<Kernel>));
}

}  // namespace torchqrnn::ops
