// Times are estimates in microseconds, from rates measured on an H100.
#include "kernels/cuda/path.h"

#include <algorithm>

namespace torchqrnn::kernels::cuda {
namespace {

/// What a launch costs the GPU, and the host. Autograd's thread makes it dearer in training.
constexpr double kGap = 2;
constexpr double kLaunch = 5;
constexpr double kTrainingLaunch = 8;

/// What a multiprocessor's share of the card does in a microsecond.
constexpr double kProductBytes = 5.2e6;  ///< Multiplications, times the element's bytes.
constexpr double kMemoryBytes = 2e4;

/// A job of the fused layer, for 3 gates of 128 tokens.
struct JobTimes {
  double line;  ///< Of the product's depth.
  double epilogue;
  double unaligned_rows;  ///< What they add to the epilogue.
};
constexpr JobTimes kForward{0.53, 4.5, 3};
constexpr JobTimes kBackward{0.65, 10, 12};

/// For a cell to pass from one tile to the next.
constexpr double kLink = 0.4;

double real(std::int64_t count) {
  return static_cast<double>(count);
}

/// The host runs ahead of the GPU, so the slower of them counts.
double call_time(const LayerSizes& layer, int launches, double kernels) {
  return std::max(launches * (layer.training ? kTrainingLaunch : kLaunch),
                  launches * kGap + kernels);
}

double fused_kernel_time(const LayerSizes& layer, int multiprocessors, const JobTimes& job) {
  const sm90::Tiling tiling = layer.tiling();
  const double size = layer.gates * tiling.steps / 48.0;
  const double product =
      job.line * size * real(layer.window * ceil_div(layer.features * layer.element_bytes, 128));
  const bool is_aligned = layer.batch.units * layer.element_bytes % 16 == 0;
  const double pooling = (job.epilogue + (is_aligned ? 0 : job.unaligned_rows)) * size;
  const double turns =
      real(ceil_div(tiling.tickets(), std::max(multiprocessors / sm90::kClusterBlocks, 1)));
  const double links = real(layer.longest / (std::int64_t{sm90::kTileSegments} * tiling.steps));
  const double busy = (turns - 1) * std::max(product, (product + pooling) / 2);
  return product + pooling + std::max(busy, links * kLink);
}

double fused_time(const LayerSizes& layer, int multiprocessors) {
  const double backward = layer.training ? fused_kernel_time(layer, multiprocessors, kBackward) : 0;
  return call_time(layer, layer.training ? 4 : 2,
                   fused_kernel_time(layer, multiprocessors, kForward) + backward);
}

double portable_time(const LayerSizes& layer, int multiprocessors) {
  const double rows = real(layer.batch.steps * layer.batch.batch) * layer.directions;
  const double units = real(layer.batch.units);
  const double depth = real(layer.window * layer.features);
  const double per_element = rows * layer.element_bytes / multiprocessors;
  const double product = std::max(depth * units * layer.gates / kProductBytes,
                                  (depth + units * layer.gates) / kMemoryBytes);
  const int scan_passes = layer.gates + 1 + (layer.training ? 2 * layer.gates + 1 : 0);
  const double moved = units * scan_passes + (layer.window > 1 ? depth + real(layer.features) : 0);
  // The library's product takes the host as long as three launches, and a scan as long as two.
  const int launches = 3 + layer.directions * (layer.training ? 4 : 2);
  return call_time(layer, launches, per_element * (product + moved / kMemoryBytes));
}

}  // namespace

bool fits_fused(const LayerSizes& layer) {
  constexpr std::int64_t kWidest = 1 << 24;
  return layer.tiling().tiles > 0 && layer.features * layer.window < kWidest &&
         layer.batch.units < kWidest;
}

bool fused_is_faster(const LayerSizes& layer, int multiprocessors) {
  return fused_time(layer, multiprocessors) < portable_time(layer, multiprocessors);
}

bool step_is_faster(const LayerSizes& layer) {
  // Each sequence reads the weights again.
  constexpr std::int64_t kMostSequences = 32;
  constexpr std::int64_t kMostWeightsRead = 1 << 24;
  const std::int64_t weights = layer.gates * layer.batch.units * layer.window * layer.features;
  return layer.batch.batch <= kMostSequences && layer.batch.batch * weights <= kMostWeightsRead;
}

}  // namespace torchqrnn::kernels::cuda
