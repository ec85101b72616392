// Which kernels run a layer. It is chosen from sizes alone, so that a call repeats bitwise.
#pragma once

#include <span>

#include "kernels/cuda/common/geometry.h"

namespace torchqrnn::kernels::cuda {

enum class Path : std::uint8_t {
  Portable,  ///< The library's product, and then the scan.
  Fused,     ///< sm90/
  Step,      ///< stack/, as is the next. All levels of a call take these, or none.
  Small,     ///< It keeps for backward what the portable path does.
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

/// Whether its indices reach.
bool fits_fused(const LayerSizes& layer);

/// Only for a layer that fits.
bool fused_is_faster(const LayerSizes& layer, int multiprocessors);

/// Whether its indices reach.
bool fits_small(const LayerSizes& layer);

/// Than the faster of the portable path and, if it may run, the fused one. Only for layers that
/// fit.
bool small_is_faster(std::span<const LayerSizes> layers, bool may_fuse, int multiprocessors);

/// For a single step with nothing to train, skip or reset.
bool step_is_faster(const LayerSizes& layer);

}  // namespace torchqrnn::kernels::cuda
