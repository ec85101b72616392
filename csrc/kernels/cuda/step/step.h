// One step of a few sequences in one launch: window, product and pooling. Streaming is bound by
// the host, for which a library's product alone costs more than this.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/args.h"

namespace torchqrnn::kernels::cuda {

/// Everything is contiguous, but for the output's pitch. Cells are in float32 at least.
struct StepArgs {
  const void* input;       ///< (batch, features)
  const void* history;     ///< Optional (window − 1, batch, features), oldest step first.
  const void* weight;      ///< (gates · units, window · features)
  const void* bias;        ///< Optional.
  const void* first_cell;  ///< Optional.
  void* last_cell;
  void* last_output;
  void* output;
  std::int64_t output_pitch;
  int batch;
  int features;
  int units;
  int window;
  double gate_scale;
  double forget_sign;
};

void launch_step(const StepArgs& args, const Rule& rule, Element element, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
