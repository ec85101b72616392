// Times are estimates in microseconds, from rates measured on an H100.
#include "kernels/cuda/path.h"

#include <algorithm>

#include "kernels/cuda/sm90/tiling.h"
#include "kernels/cuda/stack/tiling.h"

namespace torchqrnn::kernels::cuda {
namespace {

/// What a launch costs the GPU, and the host. Autograd's thread makes it dearer in training.
constexpr double kGap = 2;
constexpr double kLaunch = 5;
constexpr double kTrainingLaunch = 8;

/// What a multiprocessor's share of the card does in a microsecond.
constexpr double kGemmBytes = 5.2e6;  ///< Multiplications, times the element's bytes.
constexpr double kMemoryBytes = 2e4;

/// A job of the fused layer, for 3 gates of 128 tokens.
struct JobTimes {
  double line;  ///< Of the GEMM's depth.
  double epilogue;
  double unaligned_rows;  ///< What they add to the epilogue.
};
constexpr JobTimes kForward{0.53, 4.5, 3};
/// These two are fitted to where the paths tie in training, which the card's power limit decides.
constexpr JobTimes kSavingForward{0.77, 5.5, 3};
constexpr JobTimes kBackward{0.77, 12, 2};

/// A job of a last stage's backward, which has no GEMM.
constexpr double kScanJob = 6.5;

/// For a cell to pass from one tile to the next.
constexpr double kLink = 0.4;

/// A job of a small stack, alone on its multiprocessor and among others.
struct SmallJob {
  double epilogue;
  double slab;

  double operator()(double slabs) const { return epilogue + slabs * slab; }
};
constexpr SmallJob kSmallAlone{2.8, 0.28};
constexpr SmallJob kSmallBusy{2, 0.4};
constexpr double kSmallLink = 0.7;
constexpr double kSmallTraining = 3.1;

/// What the other paths cost the host for each level, beyond their launches.
constexpr double kLevel = 15;
constexpr double kTrainingLevel = 80;

double real(std::int64_t count) {
  return static_cast<double>(count);
}

/// One pooling of a layer, and the GEMM over the cells that only a second one has.
struct Stage {
  std::int64_t units;
  sm90::Window cells{};
};

int stage_count(const LayerSizes& layer) {
  return layer.second_units > 0 ? 2 : 1;
}

Stage stage_of(const LayerSizes& layer, int index) {
  return index == 0 ? Stage{layer.units}
                    : Stage{layer.second_units, {static_cast<int>(layer.units), kCellTaps}};
}

sm90::Tiling tile_stage(const LayerSizes& layer, const Stage& stage) {
  return sm90::tile_layer(layer.batch, stage.units, layer.gates, layer.window + stage.cells.taps,
                          layer.directions);
}

/// The host runs ahead of the GPU, so the slower of them counts.
double call_time(const LayerSizes& layer, int launches, double kernels) {
  return std::max(launches * (layer.training ? kTrainingLaunch : kLaunch),
                  launches * kGap + kernels);
}

/// `lines` are the depth of the kernel's GEMM.
double fused_kernel_time(const LayerSizes& layer, const Stage& stage, int lines,
                         int multiprocessors, const JobTimes& job) {
  const sm90::Tiling tiling = tile_stage(layer, stage);
  const double size = layer.gates * tiling.steps / 48.0;
  const double gemm = job.line * size * lines;
  const bool is_aligned = stage.units * layer.element_bytes % 16 == 0;
  const double pooling = (job.epilogue + (is_aligned ? 0 : job.unaligned_rows)) * size;
  const double waves =
      real(ceil_div(tiling.tickets(), std::max(multiprocessors / sm90::kClusterBlocks, 1)));
  const double links = real(layer.longest / (std::int64_t{sm90::kTileSegments} * tiling.steps));
  const double busy = (waves - 1) * std::max(gemm, (gemm + pooling) / 2);
  return gemm + pooling + std::max(busy, links * kLink);
}

/// Without the gradients of the input and the weights, as is `portable_time`.
double fused_time(const LayerSizes& layer, int multiprocessors) {
  const int stages = stage_count(layer);
  const sm90::Window input{static_cast<int>(layer.features), static_cast<int>(layer.window)};
  double kernels = 0;
  for (int index = 0; index < stages; ++index) {
    const Stage stage = stage_of(layer, index);
    const int lines = input.lines(layer.element_bytes) + stage.cells.lines(layer.element_bytes);
    kernels += fused_kernel_time(layer, stage, lines, multiprocessors,
                                 layer.training ? kSavingForward : kForward);
  }
  if (!layer.training) {
    return call_time(layer, 1 + stages, kernels);
  }
  const sm90::Tiling last = tile_stage(layer, stage_of(layer, stages - 1));
  kernels += kScanJob * layer.gates * last.steps / 48 *
             std::max(real(last.tiles) * last.columns() / multiprocessors, 2.0);
  if (stages == 2) {
    const sm90::Window gates{static_cast<int>(layer.gates * layer.second_units), 1};
    kernels += fused_kernel_time(layer, stage_of(layer, 0), gates.lines(layer.element_bytes),
                                 multiprocessors, kBackward);
  }
  return call_time(layer, 2 * (1 + stages) + (stages - 1) * layer.directions, kernels);
}

/// For one byte of one token's element: the GEMM over a window, and writing that out.
double window_time(std::int64_t features, std::int64_t taps, double gates_written, double gates) {
  const double depth = real(taps * features);
  return std::max(depth * gates / kGemmBytes, (depth + gates_written) / kMemoryBytes) +
         (taps > 1 ? depth + real(features) : 0) / kMemoryBytes;
}

double portable_time(const LayerSizes& layer, int multiprocessors) {
  const double rows = real(layer.batch.tokens()) * layer.directions;
  const double units = real(layer.units + layer.second_units);
  const int scan_passes = layer.gates + 1 + (layer.training ? 2 * layer.gates + 1 : 0);
  double per_byte =
      units * scan_passes / kMemoryBytes +
      window_time(layer.features, layer.window, units * layer.gates, units * layer.gates);
  // The library's GEMM takes the host as long as three launches, and a scan as long as two.
  int launches = 3 + stage_count(layer) * layer.directions * (layer.training ? 4 : 2);
  if (layer.second_units > 0) {
    const double gates = real(layer.second_units * layer.gates);
    per_byte += window_time(layer.units, kCellTaps, 2 * gates, gates) * (layer.training ? 2 : 1);
    launches += 4 * layer.directions;
  }
  return call_time(layer, launches, rows * layer.element_bytes / multiprocessors * per_byte);
}

/// The gradients of the input and the weights, which cost both of those paths about the same.
double backward_gemms_time(const LayerSizes& layer, int multiprocessors) {
  const double weights =
      real(layer.gates * (2 * (layer.units + layer.second_units) * layer.window * layer.features +
                          layer.second_units * kCellTaps * layer.units));
  return call_time(layer, 8 + 8 * layer.directions,
                   weights * real(layer.batch.tokens() * layer.directions) * layer.element_bytes /
                       (kGemmBytes * multiprocessors));
}

double small_time(const LayerSizes& layer, int multiprocessors) {
  const double tiles = stack::tile_batch(layer.batch).tiles();
  double time = 0;
  for (int index = 0; index < 2; ++index) {
    const Stage stage = stage_of(layer, index);
    const sm90::Window input{static_cast<int>(layer.features), static_cast<int>(layer.window)};
    const double slabs = input.lines(layer.element_bytes) + stage.cells.lines(layer.element_bytes);
    const double jobs = tiles * real(ceil_div(stage.units, stack::kColumnUnits) * layer.directions);
    const double waves = jobs / multiprocessors;
    time += kGap + std::max(kSmallAlone(slabs) + real(layer.longest / stack::kTile) * kSmallLink,
                            waves * kSmallBusy(slabs));
  }
  return layer.training ? kSmallTraining * time : time;
}

}  // namespace

bool fits_small(const LayerSizes& layer) {
  constexpr double kLargest = 1 << 30;
  const double widest =
      real(layer.features * layer.window + 4 * (layer.units + layer.second_units + 8));
  const double tokens = real(layer.batch.tokens() + layer.batch.sequences * kCheckpointSteps);
  return std::max(tokens, widest) * widest < kLargest;
}

bool small_is_faster(std::span<const LayerSizes> layers, bool may_fuse, int multiprocessors) {
  double gain = 0;
  for (const LayerSizes& layer : layers) {
    const double portable = portable_time(layer, multiprocessors);
    gain += may_fuse ? std::min(portable, fused_time(layer, multiprocessors)) : portable;
    gain += layer.training ? kTrainingLevel + backward_gemms_time(layer, multiprocessors) : kLevel;
    gain -= small_time(layer, multiprocessors);
  }
  return gain > 0;
}

bool fits_fused(const LayerSizes& layer) {
  constexpr std::int64_t kWidest = 1 << 24;
  const auto fits = [&](const Stage& stage) {
    return tile_stage(layer, stage).tiles > 0 && stage.units < kWidest;
  };
  return layer.features * layer.window < kWidest && fits(stage_of(layer, 0)) &&
         fits(stage_of(layer, stage_count(layer) - 1));
}

bool fused_is_faster(const LayerSizes& layer, int multiprocessors) {
  return fused_time(layer, multiprocessors) < portable_time(layer, multiprocessors);
}

bool step_is_faster(const LayerSizes& layer) {
  // Each sequence reads the weights again.
  constexpr std::int64_t kMostSequences = 32;
  constexpr std::int64_t kMostWeightsRead = 1 << 24;
  const std::int64_t weights =
      layer.gates * ((layer.units + layer.second_units) * layer.window * layer.features +
                     layer.second_units * kCellTaps * layer.units);
  return layer.batch.sequences <= kMostSequences &&
         layer.batch.sequences * weights <= kMostWeightsRead;
}

}  // namespace torchqrnn::kernels::cuda
