// GEMMs through cuBLASLt. ATen can only choose TF32 through a global switch.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "ops/backend/backend.h"

namespace torchqrnn::ops {
namespace {

/// This is what cuBLAS asks for on Hopper. With less, it cannot split a weight gradient's long sum.
constexpr std::size_t kMostWorkspace = 32 << 20;

cudaDataType data_type(const at::Tensor& tensor) {
  return at::cuda::ScalarTypeToCudaDataType(tensor.scalar_type());
}

std::uint32_t alignment_of(const at::Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) | 256U;
  return static_cast<std::uint32_t>(address & (~address + 1));
}

/// A (rows, depth) operand as cuBLAS sees it, in column-major order.
struct CublasOperand {
  at::Tensor matrix;
  bool depth_first = true;
  cublasLtMatrixLayoutOpaque_t layout{};

  explicit CublasOperand(at::Tensor source) : matrix(std::move(source)) {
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
void set_attribute(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t name,
                   const Value& value) {
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescSetAttribute(
      description, name, static_cast<const void*>(&value), sizeof(Value)));
}

template <typename Value>
void set_attribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
                   const Value& value) {
  TORCH_CUDABLAS_CHECK(
      cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(Value)));
}

/// Returns how split-K may add its partial sums: never in half precision, and not at all if torch's
/// switches forbid it.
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

/// This runs a GEMM that cuBLASLt has no kernel for, such as one of bfloat16 before Ampere.
void gemm_by_aten(const Gemm& gemm, const at::Tensor& output) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = at::toOpMathType(gemm.left.scalar_type());
  const at::Tensor result =
      at::linear(gemm.left.to(dtype), gemm.right.to(dtype), cast_if_given(gemm.bias, dtype));
  gemm.accumulates ? output.add_(result) : output.copy_(result);
}

}  // namespace

// In column-major terms, output = right · leftᵀ + bias.
void cublas_gemm(const Gemm& gemm, const at::Tensor& output) {
  // cuBLASLt needs a current context, and a new thread has none if the allocator had memory cached.
  // Any query of the runtime binds one. Setting the device would also replace a green context.
  c10::cuda::currentStreamCaptureStatusMayInitCtx();
  CublasOperand left(gemm.left);
  CublasOperand right(gemm.right);
  const bool is_double = output.scalar_type() == at::kDouble;
  const bool tf32 = gemm.tf32 && left.matrix.scalar_type() == at::kFloat;
  cublasLtMatmulDescOpaque_t description{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(
      &description,
      is_double ? CUBLAS_COMPUTE_64F : (tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F),
      is_double ? CUDA_R_64F : CUDA_R_32F));
  set_attribute(&description, CUBLASLT_MATMUL_DESC_TRANSA,
                right.depth_first ? CUBLAS_OP_T : CUBLAS_OP_N);
  set_attribute(&description, CUBLASLT_MATMUL_DESC_TRANSB,
                left.depth_first ? CUBLAS_OP_N : CUBLAS_OP_T);
  const bool bias_fits =
      !gemm.bias.defined() || (gemm.bias.is_contiguous() && alignment_of(gemm.bias) >= 16);
  const at::Tensor bias = bias_fits ? gemm.bias : gemm.bias.clone(at::MemoryFormat::Contiguous);
  if (bias.defined()) {
    set_attribute(&description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set_attribute(&description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.const_data_ptr());
  }
  cublasLtMatrixLayoutOpaque_t layout{};
  TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, data_type(output), output.size(1),
                                                output.size(0),
                                                std::max(output.stride(0), output.size(1))));

  cublasLtMatmulPreferenceOpaque_t preference{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                alignment_of(right.matrix));
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(left.matrix));
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(output));
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(output));
  set_attribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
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
    return gemm_by_aten(gemm, output);
  }
  const std::int64_t rest = left.matrix.size(1) % kSplitKBlock;
  const std::int64_t whole = left.matrix.size(1) - rest;
  if (whole > 0 && rest > 0 && may_drop_terms(choice.algo, whole + rest)) {
    // The few terms go first, so that a half output rounds only their small sum twice.
    cublas_gemm({left.matrix.narrow(1, whole, rest), right.matrix.narrow(1, whole, rest), gemm.bias,
                 tf32, gemm.accumulates},
                output);
    return cublas_gemm(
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
      left.matrix.const_data_ptr(), &left.layout, factor(gemm.accumulates), output.data_ptr(),
      &layout, output.data_ptr(), &layout, &choice.algo, workspace.get(), choice.workspaceSize,
      c10::cuda::getCurrentCUDAStream()));
}

}  // namespace torchqrnn::ops
