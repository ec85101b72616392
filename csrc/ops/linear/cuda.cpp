// The float32 product at nn.LSTM's precision. ATen can only choose TF32 through a global flag, so
// this calls cuBLASLt itself.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "ops/linear/linear.h"

namespace torchqrnn::ops::cuda {
namespace {

bool lstm_uses_tf32() {
  const at::Context& context = at::globalContext();
  // Without cuDNN, nn.LSTM is made of ordinary products.
  const at::Float32Op op = context.userEnabledCuDNN() ? at::Float32Op::RNN : at::Float32Op::MATMUL;
  return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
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
    TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, depth_first ? depth : rows,
                                                  depth_first ? rows : depth, leading));
  }

  std::uint32_t alignment() const {
    const auto address = reinterpret_cast<std::uintptr_t>(matrix.const_data_ptr()) | 256U;
    return static_cast<std::uint32_t>(address & (~address + 1));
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

/// In column-major terms, output = weight · inputᵀ + bias.
void multiply(Operand input, Operand weight, const at::Tensor& bias, const at::Tensor& output,
              bool tf32) {
  cublasLtMatmulDescOpaque_t product{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(
      &product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  set(&product, CUBLASLT_MATMUL_DESC_TRANSA, weight.depth_first ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(&product, CUBLASLT_MATMUL_DESC_TRANSB, input.depth_first ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (bias.defined()) {
    set(&product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.const_data_ptr());
  }
  const std::int64_t features = weight.matrix.size(0);
  cublasLtMatrixLayoutOpaque_t layout{};
  TORCH_CUDABLAS_CHECK(
      cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, features, input.matrix.size(0), features));

  const std::size_t workspace_bytes = at::cuda::getCUDABlasLtWorkspaceSize();
  cublasLtMatmulPreferenceOpaque_t preference{};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
  set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, weight.alignment());
  set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, input.alignment());

  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulHeuristicResult_t choice{};
  int choices = 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmulAlgoGetHeuristic(handle, &product, &weight.layout,
                                                      &input.layout, &layout, &layout, &preference,
                                                      1, &choice, &choices));
  TORCH_CHECK(choices > 0, "torchqrnn: cuBLASLt has no kernel for input ", input.matrix.sizes(),
              " and weight ", weight.matrix.sizes());
  const c10::DataPtr workspace = at::cuda::getCUDADeviceAllocator()->allocate(choice.workspaceSize);
  const float one = 1;
  const float zero = 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmul(handle, &product, &one, weight.matrix.const_data_ptr(),
                                      &weight.layout, input.matrix.const_data_ptr(), &input.layout,
                                      &zero, output.data_ptr(), &layout, output.data_ptr(), &layout,
                                      &choice.algo, workspace.get(), choice.workspaceSize,
                                      c10::cuda::getCurrentCUDAStream()));
}

at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias) {
  const c10::cuda::CUDAGuard guard(input.device());
  at::Tensor output = allocate_linear(input, weight, bias);
  if (output.numel() == 0 || input.size(-1) == 0) {
    return is_given(bias) ? output.copy_(*bias) : output.zero_();
  }
  // Nothing else has made this thread's context current if the allocator had memory cached.
  C10_CUDA_CHECK(c10::cuda::SetDevice(input.device().index(), /*force=*/true));
  const bool tf32 = lstm_uses_tf32();
  const at::Tensor rows = input.reshape({-1, input.size(-1)});
  // The fastest TF32 kernels want both operands contiguous along the sum. The weight is small
  // enough to copy once there are many more rows than it has.
  const bool copy_weight = tf32 && rows.stride(1) == 1 && rows.size(0) >= 8 * weight.size(0);
  at::Tensor aligned_bias;
  if (is_given(bias)) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(bias->const_data_ptr()) % 16 == 0;
    aligned_bias = aligned ? bias->contiguous() : bias->clone(at::MemoryFormat::Contiguous);
  }
  multiply(Operand(rows), Operand(copy_weight ? weight.contiguous() : weight), aligned_bias, output,
           tf32);
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, CUDA, library) {
  library.impl("_linear", TORCH_FN(linear_kernel));
}

}  // namespace torchqrnn::ops::cuda
