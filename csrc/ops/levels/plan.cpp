// Chooses how each level runs: its path, its padding, and what it saves for backward.
#include <c10/util/env.h>

#include "kernels/cuda/sm90/tiling.h"
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

std::optional<Path> forced_path() {
  const std::string name = c10::utils::get_env("TORCHQRNN_PATH").value_or("");
  for (const auto& [known, path] :
       {std::pair("portable", Path::Portable), {"fused", Path::Fused}, {"small", Path::Small}}) {
    if (name == known) {
      return path;
    }
  }
  TORCH_CHECK_VALUE(name.empty() || name == "auto",
                    "TORCHQRNN_PATH must be auto, portable, fused or small, got '", name, "'");
  return std::nullopt;
}

/// The CPU's fused layer always wins with our own GEMM on whole sequences. In other cases its
/// copies of the tokens pay only once the whole batch's gates would leave the cache.
bool suits_fused_cpu(const Level& level, const at::Tensor& input) {
  constexpr std::int64_t kGatesInCache = 1 << 19;
  const SequenceLayout& layout = level.layout;
  const std::int64_t tokens = example_size(input.sym_size(0) * input.sym_size(1));
  const bool is_whole = !layout.is_ragged() && !layout.has_padding() && !layout.has_resets();
  return (is_whole && prefers_own_cpu_gemm(level.dtype, tokens)) ||
         tokens * level.gate_rows() >= kGatesInCache;
}

void pad_sizes(Level& level, std::int64_t alignment) {
  // The step kernel uses no tensor cores.
  level.alignment = level.path == Path::Step ? 1 : alignment;
  const auto padded = [&](std::int64_t count) {
    const auto multiple =
        std::max<std::int64_t>(level.alignment / c10::elementSize(level.dtype), 1);
    return kernels::ceil_div(count, multiple) * multiple;
  };
  level.padded_features = padded(level.features);
  level.padded_cells = padded(level.units[0]);
  level.stage_offsets = {0, padded(level.rows_of(0))};
  level.padded_gate_rows = level.stage_offsets[1] + padded(level.rows_of(1));
  // Grouping pays in the library's GEMMs on a GPU, which every path's backward has.
  const bool has_library_gemms = level.training || level.path == Path::Portable;
  level.group_size = has_library_gemms && level.window == 1 && alignment > 1 ? level.directions : 1;
}

/// A compiled graph made its plan when it was traced. It may now run at other sizes, or with TF32
/// switched, and must still save the same tensors.
void follow_saved_plan(const Call& call, PerLevel<Level>& levels) {
  const at::IntArrayRef saves_gate_matrix = call.plan.slice(kSavesGateMatrix);
  const bool stays_small =
      levels[0].path == Path::Small && std::ranges::count(saves_gate_matrix, 0) == 0;
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    Level& level = levels[depth];
    level.saves_gate_matrix = saves_gate_matrix[depth] != 0;
    if (!stays_small) {
      level.path = !level.saves_gate_matrix && level.may_fuse() ? Path::Fused : Path::Portable;
    }
  }
}

}  // namespace

PerLevel<Level> plan_levels(const Call& call, bool training) {
  PerLevel<Shape> shapes = checked_shapes(call);
  const Backend& backend = backend_of(call.input);
  const bool tf32 = call.dtype == at::kFloat && backend.uses_tf32(shapes[0].kind->precision());
  PerLevel<Level> levels;
  for (Shape& shape : shapes) {
    levels.push_back({std::move(shape), {.training = training, .tf32 = tf32}});
  }
  // A relay reads the gates, and only the portable path stores those.
  const std::optional<Path> forced =
      CurrentRelay::get() != nullptr ? Path::Portable : forced_path();
  if constexpr (kWithCuda) {
    if (call.input.is_cuda()) {
      choose_gpu_paths(call, levels, forced);
    }
  }
  if (call.trains()) {
    TORCH_CHECK(call.plan[kAlignment] == backend.alignment() || call.input.is_meta(),
                "the plan was made for another device");
    follow_saved_plan(call, levels);
  }
  for (Level& level : levels) {
    const bool may_fuse = call.input.is_cpu() && !training && call.zoneout_masks.empty();
    if (!call.quantized.empty() ||
        (may_fuse && (forced ? forced == Path::Fused : suits_fused_cpu(level, call.input)))) {
      level.path = Path::FusedCpu;
    }
    pad_sizes(level, call.trains() ? std::max<std::int64_t>(call.plan[kAlignment], 1)
                                   : backend.alignment());
    // cuBLAS would write padded gradients, which must then be copied without their padding. With
    // two stages, that extra buffer lifts peak memory above an LSTM's. Our kernel writes them in
    // place, but needs both directions' gate gradients at once, so the level must be one group.
    level.borrows_weight_grads = !forced && level.may_fuse() && level.has_two_stages() &&
                                 level.pads_weight_columns() && level.groups() == 1;
  }
  return levels;
}

c10::SymInt Level::checkpoint_count(int stage, const at::Tensor& input) const {
  const Rule& rule = kind->rules[stage];
  const c10::SymInt of_direction =
      saves_gate_matrix
          ? checkpoint_size(layout, input, rule, units[stage])
          : kernels::cuda::sm90::count_saved_floats(layout.steps(input), layout.sequences(input),
                                                    layout.is_ragged(), rule.gates, units[stage]);
  return of_direction * directions;
}

}  // namespace torchqrnn::ops::levels
