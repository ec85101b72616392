// Which kernels run a layer. It is chosen from sizes alone, so that a call repeats bitwise.
#pragma once

#include <span>

#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda {

enum class Path : std::uint8_t {
  Portable,  ///< The library's GEMM, and then the scan.
  Fused,     ///< The kernels in sm90/.
  Step,      ///< In stack/. If one level of a call takes this or the next path, all do.
  Small,     ///< In stack/. It saves for backward what the portable path saves.
  FusedCpu,  ///< The kernel in kernels/cpu/layer.cpp, for inference.
};

struct LayerSizes {
  BatchSizes batch;
  std::int64_t longest = 0;  ///< The steps of the longest sequence.
  std::int64_t features = 0;
  std::int64_t window = 1;
  int gates = 0;
  int directions = 1;
  int element_bytes = 0;
  bool training = false;
  std::int64_t units = 0;
  std::int64_t second_units = 0;  ///< Of a second stage, which also reads two taps of the cells.
};

/// True if the fused kernel's 32-bit indices can address a layer of these sizes.
bool fits_fused(const LayerSizes& layer);

/// True if the fused path is estimated to beat the portable one. The layer must fit.
bool fused_is_faster(const LayerSizes& layer, int multiprocessors);

/// True if the small path's 32-bit indices can address a layer of these sizes.
bool fits_small(const LayerSizes& layer);

/// True if the small path is estimated to beat both the portable one and, if `may_fuse`, the fused
/// one. Every layer must fit.
bool small_is_faster(std::span<const LayerSizes> layers, bool may_fuse, int multiprocessors);

/// True if the step path is estimated to beat the others. It only runs a single step, without
/// gradients, lengths, resets or zoneout masks.
bool step_is_faster(const LayerSizes& layer);

}  // namespace torchqrnn::kernels::cuda
