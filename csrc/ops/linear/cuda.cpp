#include "ops/linear/cuda.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>
#include <ATen/ops/linear.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/env.h>
#include <torch/library.h>

namespace torchqrnn::ops::cuda {
namespace {

/// What cuBLAS asks for on Hopper. With less, it cannot split a weight gradient's long sum.
constexpr std::size_t kMostWorkspace = 32 << 20;

cudaDataType data_type(const at::Tensor& tensor) {
  return at::cuda::ScalarTypeToCudaDataType(tensor.scalar_type());
}

std::uint32_t alignment(const at::Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) | 256U;
  return static_cast<std::uint32_t>(address & (~address + 1));
}

/// A (rows, depth) operand as cuBLAS sees it, in column-major order.
struct Operand {
  at::Tensor matrix;
  bool depth_first = true;
  cublasLtMatrixLayoutOpaque_t layout{};

  explicit Operand(at::Tensor source) : matrix(std::move(source)) {
    const std::int64_t rows = matrix.size(0);
    const std::int64_t depth = matrix.size(1);
    std::int64_t leading = depth;
    if (matrix.stride(1) == 1 && matrix.stride(0) >= depth) {
      leading = matrix.stride(0);
    } else if (matrix.stride(0) == 1 && matrix.stride(1) >= rows) {
      depth_first = false;
      leading = matrix.stride(1);
    } else {
      matrix = matrix.contiguous();
    }
    TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, data_type(matrix),
                                                  depth_first ? depth : rows,
                                                  depth_first ? rows : depth, leading));
  }
};

template <typename Value>
void set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t name, const Value& value) {
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescSetAttribute(
      product, name, static_cast<const void*>(&value), sizeof(Value)));
}

template <typename Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
         const Value& value) {
  TORCH_CUDABLAS_CHECK(
      cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(Value)));
}

/// How the parts of a split sum may be added: never as halves, and not at all if torch says so.
std::uint32_t reduction_schemes(at::ScalarType operands, const at::Tensor& output) {
  constexpr auto kNoSplit = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  const at::Context& context = at::globalContext();
  if ((operands == at::kHalf && context.allowFP16ReductionCuBLAS() == kNoSplit) ||
      (operands == at::kBFloat16 && context.allowBF16ReductionCuBLAS() == kNoSplit)) {
    return CUBLASLT_REDUCTION_SCHEME_NONE;
  }
  return output.element_size() == 2 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                                    : CUBLASLT_REDUCTION_SCHEME_MASK;
}

/// Some split-K kernels round each split's share down before they round it up to their block. A
/// share that fills its blocks then leaves the remainder to nobody.
bool may_drop_terms(const cublasLtMatmulAlgo_t& algorithm, std::int64_t terms) {
  constexpr std::int64_t kSmallestBlock = 32;
  std::int32_t splits = 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmulAlgoConfigGetAttribute(
      &algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits, sizeof splits, nullptr));
  return splits > 1 && terms % splits != 0 && terms / splits % kSmallestBlock == 0;
}

/// For a product that cuBLASLt has no kernel for, such as one of bfloat16 before Ampere.
void multiply_by_aten(const Product& product, const at::Tensor& output) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = at::toOpMathType(product.left.scalar_type());
  const at::Tensor result = at::linear(product.left.to(dtype), product.right.to(dtype),
                                       cast_if_given(product.bias, dtype));
  product.accumulates ? output.add_(result) : output.copy_(result);
}

/// As for ATen's `linear`, a weight is cast once for all the calls of an autocast region.
at::Tensor linear_under_autocast(const at::Tensor& input, const at::Tensor& weight,
                                 const OptionalTensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::DispatchKey::AutocastCUDA);
  const auto cast = [](const auto& operand) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), operand);
  };
  return own_linear(cast(input), cast(weight), cast(bias));
}

at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias) {
  const c10::cuda::CUDAGuard guard(input.device());
  at::Tensor output = allocate_linear(input, weight, bias);
  if (output.numel() == 0 || input.size(-1) == 0) {
    return is_given(bias) ? output.copy_(*bias) : output.zero_();
  }
  const bool tf32 = input.scalar_type() == at::kFloat && uses_tf32(Precision::OfLstm);
  const at::Tensor rows = input.reshape({-1, input.size(-1)});
  // The fastest TF32 kernels want both operands contiguous along the sum. The weight is small
  // enough to copy once there are many more rows than it has.
  const bool copy_weight = tf32 && rows.stride(1) == 1 && rows.size(0) >= 8 * weight.size(0);
  at::Tensor aligned_bias;
  if (is_given(bias)) {
    aligned_bias =
        alignment(*bias) >= 16 ? bias->contiguous() : bias->clone(at::MemoryFormat::Contiguous);
  }
  multiply({rows, copy_weight ? weight.contiguous() : weight, aligned_bias, tf32}, as_rows(output));
  return output;
}

}  // namespace

bool uses_tf32(Precision precision) {
  // NVIDIA's libraries obey this by themselves, but the fused kernel must be told.
  static const bool is_overridden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  const at::Context& context = at::globalContext();
  // Without cuDNN, nn.LSTM is made of ordinary products.
  const bool of_cudnn = precision == Precision::OfLstm && context.userEnabledCuDNN();
  const at::Float32Op op = of_cudnn ? at::Float32Op::RNN : at::Float32Op::MATMUL;
  return !is_overridden &&
         context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

// In column-major terms, output = right · leftᵀ + bias.
void multiply(const Product& product, const at::Tensor& output) {
  // cuBLASLt needs a current context, and a new thread has none if the allocator had memory cached.
  // Any query of the runtime binds one. Setting the device would also replace a green context.
  c10::cuda::currentStreamCaptureStatusMayInitCtx();
  Operand left(product.left);
  Operand right(product.right);
  const bool is_double = output.scalar_type() == at::kDouble;
  const bool tf32 = product.tf32 && left.matrix.scalar_type() == at::kFloat;
  cublasLtMatmulDescOpaque_t description{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(
      &description,
      is_double ? CUBLAS_COMPUTE_64F : (tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F),
      is_double ? CUDA_R_64F : CUDA_R_32F));
  set(&description, CUBLASLT_MATMUL_DESC_TRANSA, right.depth_first ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(&description, CUBLASLT_MATMUL_DESC_TRANSB, left.depth_first ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (product.bias.defined()) {
    set(&description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(&description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.const_data_ptr());
  }
  cublasLtMatrixLayoutOpaque_t layout{};
  TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, data_type(output), output.size(1),
                                                output.size(0),
                                                std::max(output.stride(0), output.size(1))));

  cublasLtMatmulPreferenceOpaque_t preference{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
  set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(right.matrix));
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(left.matrix));
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(output));
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(output));
  set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      reduction_schemes(left.matrix.scalar_type(), output));

  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulHeuristicResult_t choice{};
  int choices = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle, &description, &right.layout, &left.layout, &layout,
                                     &layout, &preference, 1, &choice, &choices);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_ARCH_MISMATCH) {
    TORCH_CUDABLAS_CHECK(status);
  }
  if (status != CUBLAS_STATUS_SUCCESS || choices == 0) {
    return multiply_by_aten(product, output);
  }
  const std::int64_t rest = left.matrix.size(1) % kSplitBlock;
  const std::int64_t whole = left.matrix.size(1) - rest;
  if (whole > 0 && rest > 0 && may_drop_terms(choice.algo, whole + rest)) {
    // The few terms go first, so that a half output rounds only their small sum twice.
    multiply({left.matrix.narrow(1, whole, rest), right.matrix.narrow(1, whole, rest), product.bias,
              tf32, product.accumulates},
             output);
    return multiply(
        {left.matrix.narrow(1, 0, whole), right.matrix.narrow(1, 0, whole), {}, tf32, true},
        output);
  }
  const c10::DataPtr workspace = at::cuda::getCUDADeviceAllocator()->allocate(choice.workspaceSize);
  const auto factor = [&](bool is_one) -> const void* {
    static constexpr float kFloats[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    return is_double ? static_cast<const void*>(&kDoubles[is_one ? 1 : 0])
                     : &kFloats[is_one ? 1 : 0];
  };
  TORCH_CUDABLAS_CHECK(cublasLtMatmul(
      handle, &description, factor(true), right.matrix.const_data_ptr(), &right.layout,
      left.matrix.const_data_ptr(), &left.layout, factor(product.accumulates), output.data_ptr(),
      &layout, output.data_ptr(), &layout, &choice.algo, workspace.get(), choice.workspaceSize,
      c10::cuda::getCurrentCUDAStream()));
}

TORCH_LIBRARY_IMPL(torchqrnn, CUDA, library) {
  library.impl("_linear", TORCH_FN(linear_kernel));
}

TORCH_LIBRARY_IMPL(torchqrnn, AutocastCUDA, library) {
  library.impl("_linear", TORCH_FN(linear_under_autocast));
}

}  // namespace torchqrnn::ops::cuda
