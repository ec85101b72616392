#include "ops/levels/fused.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda/common/geometry.h"
#include "kernels/cuda/sm90/launch.h"
#include "ops/levels/operands.h"

namespace torchqrnn::ops::levels {
namespace {

namespace sm90 = kernels::cuda::sm90;

#ifdef TORCHQRNN_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

/// The last dimension of an array from `first` on, in runs of `units`.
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

sm90::Tiling tile_stage(const Level& level, int stage) {
  const SequenceLayout& layout = level.layout;
  return sm90::tile_layer({layout.steps(level.input).expect_int(),
                           layout.sequences(level.input).expect_int(), layout.is_ragged()},
                          level.stages[stage].units, level.kind->rules[stage].gates,
                          level.window + stage * kCellTaps, level.directions);
}

class FusedLaunch {
 public:
  /// In backward, `outputs` are their gradients.
  FusedLaunch(const Level& level, int stage, const States& states,
              const PerDirection<at::Tensor>& outputs)
      : level_(level), rule_(level.kind->rules[stage]), steps_(level.layout, level.input) {
    const ScanOptions options = level.scan_options(stage);
    const auto across = static_cast<int>(level.input.size(1));
    args.sequences = steps_.sequences;
    args.step_rows = level.layout.batch_first ? 1 : across;
    args.batch_rows = level.layout.batch_first ? across : 1;
    args.windows[0] = {static_cast<int>(level.padded_features), static_cast<int>(level.window)};
    if (stage > 0) {
      args.windows[1] = {static_cast<int>(level.padded_cells), kCellTaps};
    }
    args.lines = args.windows[0].lines(level.input.element_size()) +
                 args.windows[1].lines(level.input.element_size());
    args.units = static_cast<int>(level.stages[stage].units);
    args.gate_scale = static_cast<float>(options.gate_scale);
    args.inverse_gate_scale = static_cast<float>(options.inverse_gate_scale());
    args.forget_sign = static_cast<float>(options.forget_sign());
    args.multiprocessors = at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
    args.checkpoints = static_cast<float*>(address(level.stages[stage].checkpoints));
    args.tiling = tile_stage(level, stage);
    for (int direction = 0; direction < level.directions; ++direction) {
      const int group = level.group_of(direction);
      const std::int64_t first_gate = level.first_gate(direction, stage);
      const Cells& cells = level.cells[direction];
      args.directions[direction] = {
          .sources = {describe_source(level.input, level.histories[direction], level.weights[group],
                                      first_gate),
                      stage > 0 ? describe_source(cells.steps, cells.first, cells.weight, 0)
                                : sm90::Source()},
          .bias = address(level.biases[group], first_gate),
          .terms = {},
          .mask = static_cast<const std::uint8_t*>(address(level.stages[stage].masks[direction])),
          .carry_in = static_cast<const float*>(states.of(states.entering, direction)),
          .carry_out = static_cast<float*>(states.of(states.leaving, direction)),
          .rounded_cell = states.of(states.rounded_cells, direction),
          .last_output = states.of(states.last_outputs, direction),
          .output = describe_rows(outputs[direction], 0, args.units),
          .gate_grads = {},
          .bias_grads = {},
          .reverse = level.reverse[direction] ? 1 : 0};
      describe_bias_terms(args.directions[direction].terms, level, direction);
    }
  }

  sm90::LayerArgs args;

  void launch(bool backward) {
    if constexpr (kBuiltForHopper) {
      const c10::DataPtr workspace =
          at::cuda::getCUDADeviceAllocator()->allocate(args.tiling.workspace_bytes());
      args.workspace = workspace.get();
      cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
      C10_CUDA_CHECK(sm90::launch_tables(args, stream));
      C10_CUDA_CHECK((backward ? sm90::launch_backward : sm90::launch_forward)(
          args, rule_, element_of(level_.input), stream));
    }
  }

 private:
  const Level& level_;
  const Rule& rule_;
  KernelLayout steps_;
};

}  // namespace

bool has_fused_kernels(const cudaDeviceProp& card) {
  return kBuiltForHopper && card.major == 9 && card.minor == 0;
}

void launch_fused_forward(const Level& level, int stage, const States& states,
                          const PerDirection<at::Tensor>& outputs) {
  FusedLaunch(level, stage, states, outputs).launch(/*backward=*/false);
}

void launch_fused_backward(const Level& level, int stage, const States& states,
                           const PerDirection<at::Tensor>& output_grads, const GateGrads& grads) {
  FusedLaunch fused(level, stage, states, output_grads);
  for (int direction = 0; direction < level.directions; ++direction) {
    sm90::Direction& own = fused.args.directions[direction];
    own.gate_grads = describe_rows(grads.of_groups[level.group_of(direction)],
                                   level.first_gate(direction, stage), fused.args.units);
    if (grads.bias_sums.defined()) {
      own.bias_grads =
          describe_rows(grads.bias_sums, direction * level.gate_rows + level.first_row_of(stage),
                        fused.args.units);
    }
  }
  fused.launch(/*backward=*/true);
}

at::Tensor allocate_fused_bias_sums(const Level& level) {
  // Every stage has the same tiles.
  return allocate({tile_stage(level, 0).paired_tiles(), level.directions * level.gate_rows},
                  level.input, at::kFloat);
}

}  // namespace torchqrnn::ops::levels
