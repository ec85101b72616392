// One step of a few sequences in one launch: window, product and pooling. Streaming is bound by
// the host, for which a library's product alone costs more than this.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/args.h"

namespace torchqrnn::kernels::cuda {

/// What the gates read through a window. Everything is contiguous.
struct StepSource {
  const void* input = nullptr;    ///< (batch, features)
  const void* history = nullptr;  ///< Optional (window − 1, batch, features), oldest step first.
  const void* weight = nullptr;   ///< (gates · units, window · features)
  int features = 0;
  int window = 0;
};

/// Cells are contiguous, and in float32 at least.
struct StepArgs {
  StepSource sources[2];   ///< The layer's input, and for a second stage the first one's cells.
  const void* bias;        ///< Optional.
  const void* first_cell;  ///< Optional.
  void* last_cell;
  void* last_output;
  void* output;
  std::int64_t output_pitch;
  int batch;
  int units;
  double gate_scale;
  double forget_sign;
};

void launch_step(const StepArgs& args, const Rule& rule, Element element, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
