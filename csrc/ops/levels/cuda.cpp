#include "ops/linear/cuda.h"

#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/env.h>

#include "kernels/cuda/copy/copy.h"
#include "kernels/cuda/step/step.h"
#include "kernels/cuda/sum/sum.h"
#include "kernels/cuda/summary/summary.h"
#include "ops/common/modes.h"
#include "ops/levels/fused.h"

namespace torchqrnn::ops::levels {
namespace {

namespace gpu = kernels::cuda;

constexpr std::int64_t kTensorCoreBytes = 16;

at::Tensor allocate_on_cuda(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device) {
  return at::detail::empty_cuda(sizes, dtype, device, std::nullopt);
}

at::Tensor sum_rows_on_cuda(const at::Tensor& matrix) {
  if (matrix.scalar_type() != at::kFloat || matrix.size(0) > gpu::kMostSummedRows) {
    return matrix.sum(0);
  }
  at::Tensor sums = allocate({matrix.size(1)}, matrix);
  gpu::launch_row_sum(matrix.const_data_ptr<float>(), sums.data_ptr<float>(),
                      static_cast<int>(matrix.size(0)), matrix.size(1),
                      c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums;
}

std::optional<Path> forced_path() {
  const std::string name = c10::utils::get_env("TORCHQRNN_PATH").value_or("");
  TORCH_CHECK_VALUE(name.empty() || name == "auto" || name == "portable" || name == "fused",
                    "TORCHQRNN_PATH must be auto, portable or fused, got '", name, "'");
  if (name == "portable" || name == "fused") {
    return name == "fused" ? Path::Fused : Path::Portable;
  }
  return std::nullopt;
}

void plan_on_cuda(Level& level, const at::Tensor& input, bool training) {
  level.tf32 = level.dtype == at::kFloat && cuda::uses_tf32(level.kind->precision());
  const std::optional<Path> forced = forced_path();
  // A relay reads the gates and a condition adds to them, and only the portable path stores those.
  // A graph may also be traced for a card that is not here.
  if (Relaying::current() != nullptr || level.conditions[0].defined() ||
      input.get_device() >= c10::cuda::device_count()) {
    return;
  }
  const SequenceLayout& layout = level.layout;
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(input.device().index());
  const std::int64_t steps = example_size(layout.steps(input));
  const gpu::LayerSizes sizes{{steps, example_size(layout.sequences(input)), layout.is_ragged()},
                              layout.longest.value_or(steps),
                              level.features,
                              level.window,
                              level.kind->rules[0].gates,
                              level.directions,
                              static_cast<int>(c10::elementSize(level.dtype)),
                              training,
                              level.stages[0].units,
                              level.stages[1].units};
  level.can_fuse = has_fused_kernels(card) && level.dtype != at::kDouble && gpu::fits_fused(sizes);
  const bool is_plain_step = steps == 1 && !training && !layout.has_padding() &&
                             !layout.has_resets() && !level.stages[0].masks[0].defined();
  if (!forced && is_plain_step && gpu::step_is_faster(sizes)) {
    level.path = Path::Step;
  } else if (forced != Path::Portable && level.may_fuse() &&
             (forced || gpu::fused_is_faster(sizes, card.multiProcessorCount))) {
    level.path = Path::Fused;
  }
}

void copy_on_cuda(c10::ArrayRef<Copy> copies) {
  if (copies.size() > gpu::kMaxCopies) {
    copy_on_cuda(copies.slice(gpu::kMaxCopies));
    copies = copies.slice(0, gpu::kMaxCopies);
  }
  gpu::Copies all;
  Tensors sources;
  for (const auto& [given, target] : copies) {
    const bool rounds = given.scalar_type() == at::kFloat && target.element_size() == 2;
    const at::Tensor& source = sources.emplace_back(
        rounds || given.dtype() == target.dtype() ? given : given.to(target.dtype()));
    all.of[all.count++] = {{address(source), source.stride(0), source.stride(1), source.stride(2)},
                           rounds ? 1 : 0,
                           {source.size(0), source.size(1), source.size(2)},
                           address(target),
                           {target.size(0), target.size(1), target.size(2)}};
  }
  gpu::launch_copies(all, element_of(copies[0].target), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void multiply_on_cuda(const Product& product, at::Tensor& output, at::ScalarType dtype) {
  if (!output.defined()) {
    output = allocate({product.left.size(0), product.right.size(0)}, product.left, dtype);
  }
  cuda::multiply(product, output);
}

void clear(const at::Tensor& matrix) {
  const std::size_t bytes = matrix.element_size();
  C10_CUDA_CHECK(cudaMemset2DAsync(matrix.data_ptr(), matrix.stride(0) * bytes, 0,
                                   matrix.size(1) * bytes, matrix.size(0),
                                   c10::cuda::getCurrentCUDAStream()));
}

at::Tensor transposed(const at::Tensor& matrix, std::int64_t columns) {
  constexpr std::int64_t kCacheLine = 32;
  const std::int64_t pitch = kernels::ceil_div(columns, kCacheLine) * kCacheLine;
  const at::Tensor result = allocate({matrix.size(1), pitch}, matrix);
  gpu::launch_transpose({matrix.const_data_ptr<float>(), result.data_ptr<float>(), matrix.size(0),
                         matrix.size(1), pitch},
                        c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return part(result, 1, 0, columns);
}

void step(const Level& level, int stage, const States& states, int direction,
          const at::Tensor& output) {
  const ScanOptions options = level.scan_options(stage);
  const at::Tensor& weight = level.weights[direction];
  const std::int64_t first_gate = level.first_gate(direction, stage);
  gpu::StepArgs args{
      .sources = {{address(level.input), address(level.histories[direction]),
                   address(weight, first_gate * weight.size(1)), static_cast<int>(level.features),
                   static_cast<int>(level.window)}},
      .bias = address(level.biases[direction], first_gate),
      .first_cell = states.of(states.entering, direction),
      .last_cell = states.of(states.leaving, direction),
      .last_output = states.of(states.last_outputs, direction),
      .output = address(output),
      .output_pitch = output.stride(1),
      .batch = static_cast<int>(level.rows()),
      .units = static_cast<int>(output.size(2)),
      .gate_scale = options.gate_scale,
      .forget_sign = options.forget_sign()};
  if (stage > 0) {
    const Cells& cells = level.cells[direction];
    args.sources[1] = {address(cells.steps), address(cells.first), address(cells.weight),
                       static_cast<int>(level.padded_cells), kCellTaps};
  }
  gpu::launch_step(args, options.rule, element_of(output), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void forward_at_once(const Level& level, int stage, const States& states,
                     const PerDirection<at::Tensor>& outputs) {
  if (level.path == Path::Fused) {
    return launch_fused_forward(level, stage, states, outputs);
  }
  for (int direction = 0; direction < level.directions; ++direction) {
    step(level, stage, states, direction, outputs[direction]);
  }
}

at::Tensor summarize(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                     const at::Tensor& like) {
  const int chunks =
      gpu::summary_chunks(args, at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
  at::Tensor maps = allocate({2 * std::int64_t{1 + chunks}, 1, args.batch, args.units + args.spare},
                             like, at::toOpMathType(like.scalar_type()));
  gpu::launch_summary(args, rule, element_of(like), pass != ScanPass::Forward, maps.data_ptr(),
                      chunks, c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return maps;
}

}  // namespace

const Backend& cuda_backend() {
  static constexpr Backend kBackend{kTensorCoreBytes,
                                    allocate_on_cuda,
                                    sum_rows_on_cuda,
                                    copy_on_cuda,
                                    multiply_on_cuda,
                                    plan_on_cuda,
                                    clear,
                                    transposed,
                                    forward_at_once,
                                    launch_fused_backward,
                                    allocate_fused_bias_sums,
                                    summarize};
  return kBackend;
}

}  // namespace torchqrnn::ops::levels
