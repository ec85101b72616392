// Reduces a whole scan to one affine map of the cell that enters it, and writes no outputs.
// SequenceParallel gathers these maps to find the cell with which each rank starts.
//
// Each thread reduces one chunk of time, and a second kernel composes the chunks' maps. If two
// chunks give c ↦ c/2 + 1 and c ↦ c/4 + 3, the scan is c ↦ c/8 + 3.25.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "kernels/args.h"

namespace torchqrnn::kernels::cuda {

/// How many chunks of time fill the GPU.
inline int summary_chunks(const Sequences& sequences, int multiprocessors) {
  constexpr std::int64_t kThreadsPerSm = 1024;
  constexpr std::int64_t kMostChunks = 1024;
  constexpr std::int64_t kFewestSteps = 32;
  return static_cast<int>(std::min({ceil_div(kThreadsPerSm * multiprocessors, sequences.channels()),
                                    ceil_div(sequences.steps, kFewestSteps), kMostChunks}));
}

/// `maps` has room for (1 + chunks, 2, channels) cells. Its first two rows get the share of the
/// entering value that is kept, and the value that leaves. The batch has steps, and is not ragged.
void launch_summary(const ScanArgs& args, const Rule& rule, Element element, bool backward,
                    void* maps, int chunks, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
