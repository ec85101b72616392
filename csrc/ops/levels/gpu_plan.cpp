// Chooses among a GPU's paths. kernels/cuda/path.cpp has the estimates of their times.
#include <ATen/cuda/CUDAContextLight.h>

#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

namespace gpu = kernels::cuda;

/// While a graph is traced, these are the sizes of its example.
gpu::LayerSizes sizes_of(const Level& level, const at::Tensor& input) {
  const SequenceLayout& layout = level.layout;
  const std::int64_t steps = example_size(layout.steps(input));
  const gpu::BatchSizes batch{steps, example_size(layout.sequences(input)), layout.is_ragged()};
  return {batch,
          layout.longest.value_or(steps),
          level.features,
          level.window,
          level.kind->rules[0].gates,
          level.directions,
          static_cast<int>(c10::elementSize(level.dtype)),
          level.training,
          level.units[0],
          level.units[1]};
}

/// Returns the step or the small path, if the whole call should take one.
std::optional<Path> one_launch_path(const Call& call, const PerLevel<Level>& levels,
                                    std::span<const gpu::LayerSizes> sizes, int multiprocessors,
                                    std::optional<Path> forced) {
  const Level& first = levels[0];
  if (call.layers() > kMaxLayers) {
    return std::nullopt;
  }
  const bool is_plain_step = sizes[0].batch.steps == 1 && !first.training &&
                             !call.layout.has_padding() && !call.layout.has_resets() &&
                             call.zoneout_masks.empty();
  if (!forced && is_plain_step && std::ranges::all_of(sizes, gpu::step_is_faster)) {
    return Path::Step;
  }
  const bool fits = first.kind->rules[0].turns && first.has_tensor_core_type() &&
                    small_blocks(call.input.device().index()) > 0 &&
                    std::ranges::all_of(sizes, gpu::fits_small);
  const bool may_fuse = std::ranges::all_of(levels, &Level::may_fuse);
  if (fits &&
      (forced ? forced == Path::Small : gpu::small_is_faster(sizes, may_fuse, multiprocessors))) {
    return Path::Small;
  }
  return std::nullopt;
}

}  // namespace

void choose_gpu_paths(const Call& call, PerLevel<Level>& levels, std::optional<Path> forced) {
  // A graph may be traced for a card that is not here.
  if (call.input.get_device() >= c10::cuda::device_count()) {
    return;
  }
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(call.input.device().index());
  const bool is_hopper = kWithHopperKernels && card.major == 9 && card.minor == 0;
  c10::SmallVector<gpu::LayerSizes, kMaxLayers> sizes;
  for (Level& level : levels) {
    sizes.push_back(sizes_of(level, call.input));
    level.fits_fused = is_hopper && level.dtype != at::kDouble && gpu::fits_fused(sizes.back());
  }
  const std::optional<Path> whole =
      one_launch_path(call, levels, sizes, card.multiProcessorCount, forced);
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    const bool fuses = !whole && levels[depth].may_fuse() &&
                       (forced ? forced == Path::Fused
                               : gpu::fused_is_faster(sizes[depth], card.multiProcessorCount));
    levels[depth].path = whole.value_or(fuses ? Path::Fused : Path::Portable);
  }
}

}  // namespace torchqrnn::ops::levels
