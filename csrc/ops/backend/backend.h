// The primitives that differ between devices. Nothing here is checked or seen by autograd.
#pragma once

#include "ops/backend/views.h"

namespace torchqrnn::ops {

using kernels::Rule;
using kernels::Rules;

/// Code that calls into the CUDA sources stands behind `if constexpr (kWithCuda)`, so that a build
/// without them still links.
#ifdef TORCHQRNN_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

/// Whose TF32 switch a float32 GEMM on CUDA follows: nn.Linear's or nn.LSTM's.
enum class Precision : std::uint8_t { OfLinear, OfLstm };

/// Some of cuBLASLt's split-K kernels drop the end of a sum, but never of one whose length is a
/// multiple of this.
inline constexpr std::int64_t kSplitKBlock = 64;

/// left · rightᵀ + bias, for matrices of one dtype.
struct Gemm {
  at::Tensor left;
  at::Tensor right;
  at::Tensor bias{};  ///< Optional.
  bool tf32 = false;
  bool accumulates = false;  ///< Add to what the output holds.
};

/// A copy between 3-dimensional tensors. The target is contiguous. It may have another dtype, and
/// on a GPU it may be larger, in which case the rest gets zeros.
struct Copy {
  at::Tensor source;
  at::Tensor target;
  at::Tensor addend{};  ///< Optional, with the source's sizes.
};

enum class ScanPass : std::uint8_t { Forward, Backward, BackwardWithBias };

/// This class is the CPU's back end, in cpu.cpp. cuda.cpp derives the GPU's from it. Each `like`
/// gives the device and the dtype of a kernel's arrays.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Returns the bytes to which a GEMM's rows should be aligned. Only tensor cores need padding.
  virtual std::int64_t alignment() const { return 1; }
  virtual bool uses_tf32(Precision /*precision*/) const { return false; }

  /// It skips the dispatcher, since a small call's time is mostly spent on the host.
  virtual at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device) const;
  virtual void copy(c10::ArrayRef<Copy> copies) const;

  /// The matrix must have contiguous rows.
  virtual void clear(const at::Tensor& matrix) const { matrix.zero_(); }
  virtual at::Tensor sum_rows(const at::Tensor& matrix) const { return matrix.sum(0); }

  /// Returns a copy of a contiguous matrix's transpose, with zeros up to this many columns.
  virtual at::Tensor transpose(const at::Tensor& matrix, std::int64_t columns) const;

  /// The output has contiguous rows. Its dtype is the operands', or float32 if there is no bias.
  virtual void gemm(const Gemm& gemm, const at::Tensor& output) const;
  virtual void window(const kernels::WindowArgs& args, bool backward, const at::Tensor& like) const;

  /// `BackwardWithBias` may return rows whose sum is the bias gradient. All else returns nothing.
  virtual at::Tensor scan(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                          const at::Tensor& like) const;

  /// Returns the affine map that the scan is for the value that enters it. Rows 0 and 1 of the
  /// result are (1, B, channels): the decay, and the value that leaves the scan.
  virtual at::Tensor summarize(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                               const at::Tensor& like) const;
};

const Backend& backend_of(const at::Tensor& tensor);
const Backend& cuda_backend();

/// True if the GEMM in kernels/cpu should multiply this many rows, and false if torch's should.
bool prefers_own_cpu_gemm(at::ScalarType dtype, std::int64_t rows);

/// cublas.cpp has this, for the GPU's back end. The caller has set the device.
void cublas_gemm(const Gemm& gemm, const at::Tensor& output);

/// Returns an empty tensor on the device of `like`, and with its dtype unless another is given.
inline at::Tensor allocate(at::IntArrayRef sizes, const at::Tensor& like,
                           std::optional<at::ScalarType> dtype = {}) {
  return backend_of(like).empty(sizes, dtype.value_or(like.scalar_type()), like.device());
}

}  // namespace torchqrnn::ops
