// The CPU kernels. The scan and the two GEMMs are compiled once for each of the instruction sets.
#pragma once

#include <c10/core/Allocator.h>

#include <functional>

#include "kernels/args.h"

namespace torchqrnn::kernels::cpu {

/// A matrix with strides in elements.
struct Matrix {
  void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  template <typename T>
  T* at(std::int64_t row, std::int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }

  /// Returns these rows and columns, or as many of them as there are.
  template <typename T>
  Matrix part(std::int64_t row, std::int64_t row_count, std::int64_t column,
              std::int64_t column_count) const {
    return {at<T>(row, column), std::min(row_count, rows - row),
            std::min(column_count, columns - column), row_stride, column_stride};
  }

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

/// output = left · rightᵀ + bias. The output has contiguous rows, and no size is 0.
struct GemmArgs {
  Matrix left;
  Matrix right;
  Matrix output;
  void* bias = nullptr;      ///< Optional, and contiguous.
  bool accumulates = false;  ///< Add to what the output holds, in place of a bias.
  /// Optional: what `pack_weight` made of `right`, for a weight that many GEMMs share.
  const void* packed_right = nullptr;
  /// For `int8_gemm`, in place of the bias: (3, rows) with the scale, the sum and the bias of each
  /// row of `right`. That weight is contiguous, and `left` has contiguous rows.
  const float* coefficients = nullptr;
};

/// `int8_gemm` rounds each element of a token to a code from 0 to this.
inline constexpr int kLargestCode = 127;

namespace DEFAULT {
void scan(const ScanArgs& args, const Rule& rule, Element element, bool backward);
void gemm(const GemmArgs& args);
void int8_gemm(const GemmArgs& args);
c10::DataPtr pack_weight(const Matrix& weight);
}  // namespace DEFAULT

namespace AVX2 {
decltype(DEFAULT::scan) scan;
decltype(DEFAULT::gemm) gemm, int8_gemm;
decltype(DEFAULT::pack_weight) pack_weight;
}  // namespace AVX2

namespace AVX512 {
decltype(DEFAULT::scan) scan;
decltype(DEFAULT::gemm) gemm, int8_gemm;
decltype(DEFAULT::pack_weight) pack_weight;
}  // namespace AVX512

struct InstructionSet {
  const char* name;  ///< "AVX512", "AVX2" or "DEFAULT".
  decltype(&DEFAULT::scan) scan;
  decltype(&DEFAULT::gemm) gemm;  ///< It takes float32.
  decltype(&DEFAULT::gemm) int8_gemm;
  decltype(&DEFAULT::pack_weight) pack_weight;
};

/// The one that torch itself uses.
const InstructionSet& instruction_set();

bool is_amd();

void window(const WindowArgs& args, Element element, bool backward);

/// States are contiguous (sequences, units).
struct LayerStage {
  Rule rule{};
  std::int64_t units = 0;
  /// The first stage's has the rows of both stages. A second one's reads the first one's cells.
  Matrix weight;
  const float* coefficients = nullptr;  ///< With these, the weight is int8.
  Strided output;                       ///< Optional: where the stage's outputs go.
  const void* first_cells = nullptr;    ///< Optional.
  void* last_cells = nullptr;
  void* last_outputs = nullptr;
};

/// One direction of one layer, in inference. The base describes its input.
struct LayerArgs : WindowArgs {
  int stage_count = 1;
  double gate_scale = 1;
  double forget_sign = 1;
  LayerStage stages[2]{};
  Mixed biases[2]{};  ///< Optional terms that add up.
  /// If this is given, it multiplies in place of `InstructionSet::gemm`, on all of torch's threads.
  std::function<void(const GemmArgs&)> library_gemm{};
};

void fused_layer(const LayerArgs& args, Element element);

}  // namespace torchqrnn::kernels::cpu
