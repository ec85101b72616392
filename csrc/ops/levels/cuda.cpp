#include "ops/linear/cuda.h"

#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/env.h>

#include "kernels/cuda/copy/copy.h"
#include "kernels/cuda/sum/sum.h"
#include "kernels/cuda/summary/summary.h"
#include "ops/common/modes.h"
#include "ops/levels/fused.h"
#include "ops/levels/one_launch.h"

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
  for (const auto& [own, path] :
       {std::pair("portable", Path::Portable), {"fused", Path::Fused}, {"small", Path::Small}}) {
    if (name == own) {
      return path;
    }
  }
  TORCH_CHECK_VALUE(name.empty() || name == "auto",
                    "TORCHQRNN_PATH must be auto, portable, fused or small, got '", name, "'");
  return std::nullopt;
}

gpu::LayerSizes sizes_of(const Level& level, const at::Tensor& input, bool training) {
  const SequenceLayout& layout = level.layout;
  const std::int64_t steps = example_size(layout.steps(input));
  return {{steps, example_size(layout.sequences(input)), layout.is_ragged()},
          layout.longest.value_or(steps),
          level.features,
          level.window,
          level.kind->rules[0].gates,
          level.directions,
          static_cast<int>(c10::elementSize(level.dtype)),
          training,
          level.stages[0].units,
          level.stages[1].units};
}

/// The step or the small path, if the whole call should take one.
std::optional<Path> one_launch_path(const Levels& levels, std::span<const gpu::LayerSizes> sizes,
                                    at::DeviceIndex device, std::optional<Path> forced) {
  const Level& first = levels[0];
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(device);
  if (levels.size() * first.directions > kMostLayers) {
    return std::nullopt;
  }
  const bool is_plain_step = sizes[0].batch.steps == 1 && !sizes[0].training &&
                             !first.layout.has_padding() && !first.layout.has_resets() &&
                             !first.stages[0].masks[0].defined();
  if (!forced && is_plain_step && std::ranges::all_of(sizes, gpu::step_is_faster)) {
    return Path::Step;
  }
  const bool fits = first.kind->rules[0].turns && first.has_tensor_core_type() &&
                    small_blocks(device) > 0 && std::ranges::all_of(sizes, gpu::fits_small);
  if (fits && (forced ? forced == Path::Small
                      : gpu::small_is_faster(sizes, std::ranges::all_of(levels, &Level::may_fuse),
                                             card.multiProcessorCount))) {
    return Path::Small;
  }
  return std::nullopt;
}

void plan_on_cuda(Levels& levels, const at::Tensor& input, bool training) {
  const bool tf32 = levels[0].dtype == at::kFloat && cuda::uses_tf32(levels[0].kind->precision());
  const std::optional<Path> forced = forced_path();
  for (Level& level : levels) {
    level.tf32 = tf32;
  }
  // A relay reads the gates and a condition adds to them, and only the portable path stores those.
  // A graph may also be traced for a card that is not here.
  if (Relaying::current() != nullptr || levels[0].conditions[0].defined() ||
      input.get_device() >= c10::cuda::device_count()) {
    return;
  }
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(input.device().index());
  c10::SmallVector<gpu::LayerSizes, kMostLayers> sizes;
  for (Level& level : levels) {
    sizes.push_back(sizes_of(level, input, training));
    level.can_fuse =
        has_fused_kernels(card) && level.dtype != at::kDouble && gpu::fits_fused(sizes.back());
  }
  const std::optional<Path> whole = one_launch_path(levels, sizes, input.device().index(), forced);
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    const bool fuses = !whole && levels[depth].may_fuse() &&
                       (forced ? forced == Path::Fused
                               : gpu::fused_is_faster(sizes[depth], card.multiProcessorCount));
    levels[depth].path = whole.value_or(fuses ? Path::Fused : Path::Portable);
  }
}

void copy_on_cuda(c10::ArrayRef<Copy> copies) {
  if (copies.size() > gpu::kMaxCopies) {
    copy_on_cuda(copies.slice(gpu::kMaxCopies));
    copies = copies.slice(0, gpu::kMaxCopies);
  }
  gpu::Copies all;
  Tensors sources;
  for (const auto& [given, target, addend] : copies) {
    const bool adds =
        addend.defined() && addend.dtype() == given.dtype() && addend.strides() == given.strides();
    at::Tensor& source =
        sources.emplace_back(addend.defined() && !adds ? given.add(addend) : given);
    const bool rounds = source.scalar_type() == at::kFloat && target.element_size() == 2;
    const bool fits = rounds || source.dtype() == target.dtype();
    if (!fits) {
      source = (adds ? source.add(addend) : source).to(target.dtype());
    }
    all.of[all.count++] = {{address(source), source.stride(0), source.stride(1), source.stride(2)},
                           adds && fits ? address(addend) : nullptr,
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
                                    launch_fused_forward,
                                    launch_fused_backward,
                                    allocate_fused_bias_sums,
                                    summarize,
                                    forward_in_one_launch,
                                    backward_in_one_launch};
  return kBackend;
}

}  // namespace torchqrnn::ops::levels
