// The fused path's gradients of the weights, by the kernel in kernels/cuda/sm90/wgrad.
#include <ATen/cuda/CUDAContextLight.h>

#include "kernels/cuda/sm90/wgrad/launch.h"
#include "ops/levels/fused.h"

namespace torchqrnn::ops::levels {
namespace {

/// From this many weights in a layer on, cuBLAS runs nearer the card's limit than our kernel does.
/// In TF32 that takes more, since it must first transpose an operand.
constexpr std::int64_t kLargeInTf32 = 1 << 22;
constexpr std::int64_t kLargeInHalves = 1 << 19;

/// With fewer weights than this, the GEMM is bound by memory, and cuBLAS is as fast in TF32 too.
constexpr std::int64_t kSmallInTf32 = 1 << 16;

}  // namespace

bool prefers_own_weight_grads(const Backward& pass) {
  const Level& level = pass.level;
  const bool two = level.has_two_stages();
  // Otherwise the library needs its windows written out, or its results copied without padding.
  const bool library_works_in_place =
      !level.pads_weight_columns() && pass.input_gemm(0).weight_grad_reads_input() &&
      (!two || pass.cell_gemm(pass.activations, 0).weight_grad_reads_input());
  const std::int64_t weights = level.gate_rows() * level.window * level.features +
                               level.rows_of(1) * kCellTaps * level.units[0];
  // Two stages take the library three GEMMs, each of which reads the gate gradients again.
  const bool library_is_faster = level.dtype == at::kFloat
                                     ? weights >= kLargeInTf32 || (!two && weights < kSmallInTf32)
                                     : weights >= kLargeInHalves || !two;
  return !(library_works_in_place && library_is_faster);
}

void find_own_weight_grads(const Backward& pass, const at::Tensor& window_rows,
                           const PerDirection<at::Tensor>& gate_grads) {
  const Level& level = pass.level;
  const at::Tensor& input = pass.operands.input;
  const auto element_bytes = static_cast<int>(input.element_size());
  sm90::wgrad::WeightGradArgs args{
      .tokens = static_cast<int>(pass.operands.tokens()),
      .history_rows = static_cast<int>(level.layout.sequences(input).expect_int())};
  const auto add = [&](int stage, int direction) {
    const WindowedGemm gemm = stage == 0 ? pass.input_gemm(level.group_of(direction))
                                         : pass.cell_gemm(pass.activations, direction);
    const sm90::Window window{static_cast<int>(stage == 0 ? level.features : level.units[0]),
                              static_cast<int>(gemm.window)};
    const auto rows = static_cast<int>(level.gate_rows() - level.first_row_of(stage));
    const auto gap_begin = static_cast<int>(level.rows_of(0));
    const int gap = stage == 0 ? static_cast<int>(level.stage_offsets[1]) - gap_begin : 0;
    const at::Tensor columns =
        level.gates_from(gate_grads[level.group_of(direction)], direction, stage);
    at::Tensor& grad = pass.grads.weights[stage][direction];
    grad = allocate({rows, std::int64_t{window.taps} * window.features}, input,
                    level.weight_grad_type);
    const std::int64_t first_tap = direction * level.taps() + stage * level.window;
    args.add({.gate_grads = address(columns),
              .source = describe_source(as_matrix(gemm.input), gemm.history),
              .window_rows = window_rows.const_data_ptr<std::int32_t>() + first_tap * args.tokens,
              .target = mixed(grad),
              .window = window,
              .gate_bytes = row_bytes(columns),
              .gates = rows + gap,
              .gap_begin = gap_begin,
              .gap_end = gap_begin + gap},
             element_bytes);
  };
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    for (int direction = 0; pass.wanted.weights[stage] && direction < level.directions;
         ++direction) {
      add(stage, direction);
    }
  }
  args.split(element_bytes, at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
  const at::Tensor partial_sums =
      allocate({args.splits > 1 ? args.splits : 0, args.weights}, input, at::kFloat);
  args.partial_sums = static_cast<float*>(address(partial_sums));
  if constexpr (kWithHopperKernels) {
    C10_CUDA_CHECK(sm90::wgrad::launch(args, element_of(input), c10::cuda::getCurrentCUDAStream()));
  }
}

}  // namespace torchqrnn::ops::levels
