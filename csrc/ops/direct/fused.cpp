#include "ops/direct/fused.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda/common/geometry.h"
#include "kernels/cuda/sm90/launch.h"

namespace torchqrnn::ops::direct {
namespace {

namespace sm90 = kernels::cuda::sm90;

#ifdef TORCHQRNN_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

/// The columns of a matrix from `first` on, in runs of `units`.
sm90::Rows describe_rows(const at::Tensor& matrix, std::int64_t first, std::int64_t units) {
  void* data = address(matrix, first);
  const bool is_aligned = kernels::cuda::is_aligned(data, 16) &&
                          (matrix.stride(0) | units) * matrix.element_size() % 16 == 0;
  return {data, static_cast<int>(matrix.stride(0)), is_aligned ? 1 : 0};
}

class FusedLaunch {
 public:
  /// `joined` is a matrix: the level's output, or its gradient.
  FusedLaunch(const Level& level, const States& states, const at::Tensor& joined)
      : level_(level), steps_(level.layout, level.input) {
    const ScanOptions options = level.pooling.scan_options();
    const auto across = static_cast<int>(level.input.size(1));
    args.sequences = steps_.sequences;
    args.sequences.units = level.units();
    args.step_rows = level.layout.batch_first ? 1 : across;
    args.batch_rows = level.layout.batch_first ? across : 1;
    args.input = address(level.input);
    args.features = static_cast<int>(level.padded_features);
    args.units = static_cast<int>(level.units());
    args.gate_scale = static_cast<float>(options.gate_scale);
    args.inverse_gate_scale = static_cast<float>(options.inverse_gate_scale());
    args.forget_sign = static_cast<float>(options.forget_sign());
    args.multiprocessors = at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
    args.tiling =
        sm90::tile_layer(args.sequences, options.rule.gates, level.window, level.directions);
    for (int direction = 0; direction < level.directions; ++direction) {
      const at::Tensor& weight = level.weights[level.group_of(direction)];
      const at::Tensor& history = level.histories[direction];
      args.directions[direction] = {
          .weight = address(weight, level.first_gate(direction) * weight.size(1)),
          .bias = address(level.biases[level.group_of(direction)], level.first_gate(direction)),
          .history_end = address(history, history.defined() ? history.numel() : 0),
          .mask = static_cast<const std::uint8_t*>(address(level.masks[direction])),
          .carry_in = static_cast<const float*>(states.of(states.entering, direction)),
          .carry_out = static_cast<float*>(states.of(states.leaving, direction)),
          .rounded_cell = states.of(states.rounded_cells, direction),
          .last_output = states.of(states.last_outputs, direction),
          .output = describe_rows(joined, direction * level.units(), level.units()),
          .gate_grads = {},
          .bias_grads = {},
          .reverse = level.reverse[direction] ? 1 : 0};
    }
  }

  sm90::LayerArgs args;

  at::Tensor floats(at::IntArrayRef sizes) const {
    return allocate(sizes, level_.input, at::kFloat);
  }

  void launch(bool backward) {
    if constexpr (kBuiltForHopper) {
      const c10::DataPtr workspace =
          at::cuda::getCUDADeviceAllocator()->allocate(args.tiling.workspace_bytes());
      args.workspace = workspace.get();
      cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
      C10_CUDA_CHECK(sm90::launch_tables(args, stream));
      C10_CUDA_CHECK((backward ? sm90::launch_backward : sm90::launch_forward)(
          args, level_.pooling.rule, element_of(level_.input), stream));
    }
  }

 private:
  const Level& level_;
  KernelLayout steps_;
};

}  // namespace

bool has_fused_kernels() {
  const cudaDeviceProp* device = at::cuda::getCurrentDeviceProperties();
  return kBuiltForHopper && device->major == 9 && device->minor == 0;
}

at::Tensor launch_fused_forward(const Level& level, const States& states, const at::Tensor& output,
                                bool training) {
  FusedLaunch fused(level, states, matrix_of(output));
  at::Tensor checkpoints =
      training ? fused.floats({fused.args.tiling.checkpoints()}) : at::Tensor();
  fused.args.checkpoints = static_cast<float*>(address(checkpoints));
  fused.launch(/*backward=*/false);
  return checkpoints;
}

at::Tensor launch_fused_backward(const Level& level, const States& states,
                                 const at::Tensor& output_grad,
                                 const PerDirection<at::Tensor>& gate_grads, bool with_bias) {
  constexpr std::int64_t kLongestPitch = 1 << 28;
  at::Tensor rows = output_grad.is_contiguous() ? matrix_of(output_grad) : as_rows(output_grad);
  if (rows.stride(1) != 1 || rows.stride(0) >= kLongestPitch) {
    rows = rows.clone(at::MemoryFormat::Contiguous);
  }
  FusedLaunch fused(level, states, rows);
  fused.args.checkpoints = static_cast<float*>(address(level.checkpoints[0]));
  at::Tensor sums =
      with_bias
          ? fused.floats({fused.args.tiling.paired_tiles(), level.directions * level.gate_rows})
          : at::Tensor();
  for (int direction = 0; direction < level.directions; ++direction) {
    sm90::Direction& own = fused.args.directions[direction];
    own.gate_grads = describe_rows(gate_grads[level.group_of(direction)],
                                   level.first_gate(direction), level.units());
    if (with_bias) {
      own.bias_grads = describe_rows(sums, direction * level.gate_rows, level.units());
    }
  }
  fused.launch(/*backward=*/true);
  return sums;
}

}  // namespace torchqrnn::ops::direct
