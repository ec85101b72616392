// The fused path: it describes each stage of a level to the Hopper kernel in kernels/cuda/sm90.
#include <ATen/cuda/CUDAContextLight.h>

#include "kernels/cuda/sm90/launch.h"
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

namespace sm90 = kernels::cuda::sm90;

/// Describes the last dimension of an array from `first` on, in runs of `units`.
sm90::Rows describe_rows(const at::Tensor& array, std::int64_t first, std::int64_t units) {
  void* data = address(array, first);
  const std::int64_t pitch = array.stride(-2);
  const bool is_aligned =
      kernels::cuda::is_aligned(data, 16) && (pitch | units) * array.element_size() % 16 == 0;
  return {data, static_cast<int>(pitch), is_aligned ? 1 : 0};
}

sm90::Source describe_source(const at::Tensor& steps, const at::Tensor& history,
                             const at::Tensor& weight, std::int64_t first_row) {
  return {address(steps), address(history, history.defined() ? history.numel() : 0),
          address(weight, first_row * weight.size(1))};
}

sm90::Tiling tile_stage(const Level& level, const at::Tensor& input, int stage) {
  const SequenceLayout& layout = level.layout;
  return sm90::tile_layer(
      {layout.steps(input).expect_int(), layout.sequences(input).expect_int(), layout.is_ragged()},
      level.units[stage], level.kind->rules[stage].gates, level.window + stage * kCellTaps,
      level.directions);
}

/// What the backward kernel fills.
struct GateGrads {
  PerDirection<at::Tensor> of_groups{};
  at::Tensor bias_sums{};  ///< Optional rows, one for each tile, whose sum is every bias gradient.
};

/// Runs one stage of all directions. With `grads` it runs backward, and `outputs` are their
/// gradients. Either way, their rows must be contiguous and evenly spaced.
void launch_stage(const LevelPass& pass, const Activations& activations, int stage,
                  const PerDirection<at::Tensor>& outputs, const GateGrads* grads = nullptr) {
  const auto& [level, operands, all_states] = pass;
  const States& states = all_states[stage];
  const ScanOptions options = level.scan_options(stage);
  const KernelLayout steps(level.layout, operands.input);
  const auto across = static_cast<int>(operands.input.size(1));
  sm90::LayerArgs args;
  args.sequences = steps.sequences;
  args.step_rows = level.layout.batch_first ? 1 : across;
  args.batch_rows = level.layout.batch_first ? across : 1;
  args.windows[0] = {static_cast<int>(level.padded_features), static_cast<int>(level.window)};
  if (stage > 0) {
    args.windows[1] = {static_cast<int>(level.padded_cells), kCellTaps};
  }
  args.lines = args.windows[0].lines(operands.input.element_size()) +
               args.windows[1].lines(operands.input.element_size());
  args.units = static_cast<int>(level.units[stage]);
  args.gate_scale = static_cast<float>(options.gate_scale);
  args.inverse_gate_scale = static_cast<float>(options.inverse_gate_scale());
  args.forget_sign = static_cast<float>(options.forget_sign());
  args.multiprocessors = at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
  args.checkpoints = static_cast<float*>(address(activations.checkpoints[stage]));
  args.tiling = tile_stage(level, operands.input, stage);

  for (int direction = 0; direction < level.directions; ++direction) {
    const int group = level.group_of(direction);
    const std::size_t layer = level.layer(direction);
    const std::int64_t first_gate = level.first_gate(direction, stage);
    sm90::Direction& side = args.directions[direction];
    side.sources[0] = describe_source(operands.input, operands.histories[direction],
                                      operands.weights[group], first_gate);
    if (stage > 0) {
      side.sources[1] =
          describe_source(activations.cells[direction], activations.first_cells[direction],
                          operands.cell_weights[direction], 0);
    }
    side.bias = address(operands.biases[group], first_gate);
    pass.describe_bias_terms(side.terms, direction);
    side.mask = static_cast<std::uint8_t*>(address(operands.zoneout_masks[stage][direction]));
    side.carry_in = static_cast<float*>(states.address_in(states.entering, layer));
    side.carry_out = static_cast<float*>(states.address_in(states.leaving, layer));
    side.rounded_cell = states.address_in(states.rounded_cells, layer);
    side.last_output = states.address_in(states.last_outputs, layer);
    side.output = describe_rows(outputs[direction], 0, args.units);
    side.reverse = level.reverse[direction] ? 1 : 0;
    if (grads != nullptr) {
      side.gate_grads = describe_rows(grads->of_groups[group], first_gate, args.units);
    }
    if (grads != nullptr && grads->bias_sums.defined()) {
      side.bias_grads = describe_rows(
          grads->bias_sums, direction * level.gate_rows() + level.first_row_of(stage), args.units);
    }
  }

  if constexpr (kWithHopperKernels) {
    const c10::DataPtr workspace =
        at::cuda::getCUDADeviceAllocator()->allocate(args.tiling.workspace_bytes());
    args.workspace = workspace.get();
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(sm90::launch_tables(args, stream));
    C10_CUDA_CHECK((grads != nullptr ? sm90::launch_backward : sm90::launch_forward)(
        args, options.rule, element_of(operands.input), stream));
  }
}

/// Returns `part(direction)` for each of the level's directions.
template <typename Part>
PerDirection<at::Tensor> by_direction(const Level& level, const Part& part) {
  return {part(0), level.directions > 1 ? part(1) : at::Tensor()};
}

at::Tensor with_contiguous_rows(const at::Tensor& steps) {
  constexpr std::int64_t kLongestPitch = 1 << 28;
  const at::Tensor rows = as_matrix(steps);
  const bool fits = rows.stride(1) == 1 && rows.stride(0) < kLongestPitch;
  return as_steps(fits ? rows : rows.clone(at::MemoryFormat::Contiguous), steps);
}

/// Returns each direction's part of the output, or of its gradient, that the last stage has.
PerDirection<at::Tensor> last_stage_parts(const Level& level, const at::Tensor& output) {
  const at::Tensor rows = with_contiguous_rows(output);
  return by_direction(
      level, [&](int direction) { return level.output_part(rows, direction, level.last_stage()); });
}

}  // namespace

at::Tensor Forward::fused() const {
  RECORD_FUNCTION("torchqrnn::fused_forward", c10::ArrayRef<const c10::IValue>());
  if (level.has_two_stages()) {
    launch_stage(*this, activations, 0,
                 by_direction(level, [&](int direction) { return allocate_cells(direction); }));
  }
  at::Tensor output = allocate_output();
  launch_stage(*this, activations, level.last_stage(), last_stage_parts(level, output));
  for (int direction = 0; direction < level.directions; ++direction) {
    output_cells(direction, output);
  }
  return output;
}

void Backward::fused(at::Tensor output_grad) const {
  RECORD_FUNCTION("torchqrnn::fused_backward", c10::ArrayRef<const c10::IValue>());
  GateGrads gates;
  if (wanted.biases) {
    // Every stage has the same tiles.
    const int tiles = tile_stage(level, operands.input, 0).paired_tiles();
    gates.bias_sums =
        allocate({tiles, level.directions * level.gate_rows()}, output_grad, at::kFloat);
  }
  for (int group = 0; group < level.groups(); ++group) {
    gates.of_groups[group] = allocate_gate_grads(group);
  }
  launch_stage(*this, activations, level.last_stage(), last_stage_parts(level, output_grad),
               &gates);
  if (level.has_two_stages()) {
    const auto cell_grads = [&](int direction) {
      return through_cell_gemm(direction, gates.of_groups[level.group_of(direction)], output_grad);
    };
    launch_stage(*this, activations, 0, by_direction(level, cell_grads), &gates);
  }
  output_grad.reset();
  if (wanted.biases) {
    const at::Tensor all = backend_of(operands.input).sum_rows(gates.bias_sums);
    grads.biases = by_direction(level, [&](int direction) {
      return subview(all, 0, direction * level.gate_rows(), level.gate_rows());
    });
  }
  for (int group = 0; group < level.groups(); ++group) {
    through_input_gemm(group, std::exchange(gates.of_groups[group], {}));
  }
}

}  // namespace torchqrnn::ops::levels
