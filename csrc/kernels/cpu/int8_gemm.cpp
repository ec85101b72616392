// The CPU's GEMM for int8 weights. It rounds each token by that token's own range, so no token
// affects another.
//
// A token's range, with 0 in it, is cut into 127 steps. Take the token (-1, 0, 0.27). Its step is
// 0.01, so it becomes the codes (0, 100, 127), of which 100 stands for zero. Its product with the
// weights (2, -3, 2) is step · (codes · weights − 100 · Σ weights) = 0.01 · (−46 − 100). The row's
// scale and bias follow. The codes have seven bits, since processors without VNNI add two products
// in 16 bits. So the sums are exact on every processor.
//
// The depth lies in the vector lanes, so the weights are read where they lie.
#include <ATen/Parallel.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/kernels.h"

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {
namespace {

#if defined(CPU_CAPABILITY_AVX512)
#define TORCHQRNN_X86_OP(name) _mm512_##name
using Vector = __m512i;
#elif defined(CPU_CAPABILITY_AVX2)
#define TORCHQRNN_X86_OP(name) _mm256_##name
using Vector = __m256i;
#else
using Vector = std::int32_t __attribute__((vector_size(16)));
#endif

using Sums = std::int32_t __attribute__((vector_size(sizeof(Vector))));
using FourSums = std::int32_t __attribute__((vector_size(16)));
using FourFloats = float __attribute__((vector_size(16)));

constexpr std::int64_t kBytes = sizeof(Vector);
constexpr int kStripRows = 4;

/// A tile's sums must fit in the registers. AVX2 has 16 of them, and AVX-512 and NEON have 32.
constexpr int kTileTokens = kBytes == 32 ? 2 : 4;

/// The codes of this many tokens stay in L1 while all the weights pass by.
constexpr std::int64_t kGroupTokens = 32;

/// Adds four products of codes and weights to each lane.
template <bool HasVnni>
TORCHQRNN_INLINE Sums add_products(Sums sums, Vector codes, Vector weights) {
#ifdef TORCHQRNN_X86_OP
  if constexpr (HasVnni) {
    // The intrinsic would need a build of this file for VNNI alone.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
    return sums;
  }
  return sums + Sums(TORCHQRNN_X86_OP(madd_epi16)(TORCHQRNN_X86_OP(maddubs_epi16)(codes, weights),
                                                  TORCHQRNN_X86_OP(set1_epi16)(1)));
#elif defined(__aarch64__)
  const auto left = int8x16_t(codes);
  const auto right = int8x16_t(weights);
  return vpadalq_s16(sums,
                     vmlal_high_s8(vmull_s8(vget_low_s8(left), vget_low_s8(right)), left, right));
#else
  using Shorts = std::int16_t __attribute__((vector_size(kBytes)));
  const auto left = Shorts(codes);
  const auto right = Shorts(weights);
  const auto pairs = Sums((left & 0xFF) * (right << 8 >> 8) + (left >> 8) * (right >> 8));
  return sums + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}

/// Returns the total of each row's lanes.
TORCHQRNN_INLINE FourSums totals(const Sums (&rows)[kStripRows]) {
  FourSums total{};
#ifdef TORCHQRNN_X86_OP
  const auto interleaved = [](Sums first, Sums second) {
    return Vector(Sums(TORCHQRNN_X86_OP(unpacklo_epi32)(Vector(first), Vector(second))) +
                  Sums(TORCHQRNN_X86_OP(unpackhi_epi32)(Vector(first), Vector(second))));
  };
  const Vector low = interleaved(rows[0], rows[1]);
  const Vector high = interleaved(rows[2], rows[3]);
  const Sums all = Sums(TORCHQRNN_X86_OP(unpacklo_epi64)(low, high)) +
                   Sums(TORCHQRNN_X86_OP(unpackhi_epi64)(low, high));
  for (const FourSums& part : std::bit_cast<std::array<FourSums, kBytes / 16>>(all)) {
    total += part;
  }
#else
  for (int lane = 0; lane < 4; ++lane) {
    total += FourSums{rows[0][lane], rows[1][lane], rows[2][lane], rows[3][lane]};
  }
#endif
  return total;
}

/// A quantized token. An element's value is step · (code − zero), so `step` is what the field calls
/// the scale, and `zero` is the zero point. `output` is the token's row of the result.
struct Token {
  const Vector* codes;
  float step;
  float zero;
  float* output;
};

Token quantize(const float* values, std::int64_t count, Vector* codes, float* output) {
  float low = 0;
  float high = 0;
  float nan_unless_finite = 0;
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : nan_unless_finite)
  for (std::int64_t k = 0; k < count; ++k) {
    low = values[k] < low ? values[k] : low;
    high = values[k] > high ? values[k] : high;
    nan_unless_finite += values[k] * 0;
  }
  if (std::isnan(nan_unless_finite)) {
    // A step of NaN turns all of this token's results into NaN, whatever its codes are.
    return {codes, nan_unless_finite, 0, output};
  }
  const float step =
      std::max(high / kLargestCode - low / kLargestCode, std::numeric_limits<float>::min());
  const float inverse = 1 / step;
  const float zero = std::floor(0.5F - low * inverse);
  const float offset = zero + 0.5F;
  auto* bytes = reinterpret_cast<std::int8_t*>(codes);
#pragma omp simd
  for (std::int64_t k = 0; k < count; ++k) {
    bytes[k] = static_cast<std::int8_t>(
        std::min(static_cast<int>(values[k] * inverse + offset), kLargestCode));
  }
  return {codes, step, zero, output};
}

/// Up to four rows of the weight. Each is read in whole vectors: what lies beyond its end is
/// multiplied by codes of 0.
struct Strip {
  const std::int8_t* weights;
  std::int64_t depth;
  std::int64_t first_row;
  std::int64_t rows;
  bool accumulates;
  FourFloats scales{}, row_sums{}, biases{};

  /// Copies one float for each row. A whole strip's copy has a fixed size, and so is one move.
  TORCHQRNN_INLINE void copy(void* target, const void* source) const {
    rows == kStripRows ? std::memcpy(target, source, sizeof(FourFloats))
                       : std::memcpy(target, source, rows * sizeof(float));
  }
};

template <int Tokens, bool HasVnni>
TORCHQRNN_INLINE void multiply_tile(const Strip& strip, const Token* tokens) {
  Sums sums[Tokens][kStripRows] = {};
  for (std::int64_t vector = 0; vector * kBytes < strip.depth; ++vector) {
#pragma GCC unroll 4
    for (int row = 0; row < kStripRows; ++row) {
      Vector weights;
      const std::int8_t* source = strip.weights + row * strip.depth + vector * kBytes;
      std::memcpy(&weights, source, kBytes);
      if constexpr (Tokens == 1) {
        // A single token is bound by memory, and rows are too short for the hardware prefetcher.
        __builtin_prefetch(source + 2 * kStripRows * strip.depth);
      }
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token) {
        sums[token][row] =
            add_products<HasVnni>(sums[token][row], tokens[token].codes[vector], weights);
      }
    }
  }
#pragma GCC unroll 4
  for (int index = 0; index < Tokens; ++index) {
    const Token& token = tokens[index];
    FourFloats result{};
    if (strip.accumulates) {
      strip.copy(&result, token.output + strip.first_row);
    }
    const FourFloats products = __builtin_convertvector(totals(sums[index]), FourFloats);
    result += (products - token.zero * strip.row_sums) * strip.scales * token.step + strip.biases;
    strip.copy(token.output + strip.first_row, &result);
  }
}

template <bool HasVnni>
void multiply_rows(const GemmArgs& args, std::int64_t first_row, std::int64_t end_row) {
  const std::int64_t depth = args.left.columns;
  const std::int64_t all_rows = args.right.rows;
  const std::int64_t vectors = ceil_div(depth, kBytes);
  std::vector<Sums> memory((std::min(kGroupTokens, args.left.rows) + kStripRows) * vectors);
  auto* const padded_strip = reinterpret_cast<Vector*>(memory.data());
  Vector* const codes = padded_strip + kStripRows * vectors;
  for (std::int64_t first = 0; first < args.left.rows; first += kGroupTokens) {
    const std::int64_t count = std::min(kGroupTokens, args.left.rows - first);
    Token tokens[kGroupTokens];
    for (std::int64_t index = 0; index < count; ++index) {
      tokens[index] = quantize(args.left.at<float>(first + index, 0), depth,
                               codes + index * vectors, args.output.at<float>(first + index, 0));
    }
    for (std::int64_t row = first_row; row < end_row; row += kStripRows) {
      Strip strip{args.right.at<std::int8_t>(row, 0), depth, row,
                  std::min<std::int64_t>(kStripRows, all_rows - row), args.accumulates};
      strip.copy(&strip.scales, args.coefficients + row);
      strip.copy(&strip.row_sums, args.coefficients + all_rows + row);
      strip.copy(&strip.biases, args.coefficients + 2 * all_rows + row);
      if ((row + kStripRows - 1) * depth + vectors * kBytes > all_rows * depth) {
        // Whole vectors would reach beyond the end of the weight.
        std::memcpy(padded_strip, strip.weights, strip.rows * depth);
        strip.weights = reinterpret_cast<const std::int8_t*>(padded_strip);
      }
      std::int64_t index = 0;
      for (; index + kTileTokens <= count; index += kTileTokens) {
        multiply_tile<kTileTokens, HasVnni>(strip, tokens + index);
      }
      for (; index < count; ++index) {
        multiply_tile<1, HasVnni>(strip, tokens + index);
      }
    }
  }
}

}  // namespace

void int8_gemm(const GemmArgs& args) {
  constexpr std::int64_t kMultiplicationsWorthAThread = 1 << 20;
  auto* multiply = multiply_rows<false>;
#ifdef CPU_CAPABILITY_AVX512
  multiply = __builtin_cpu_supports("avx512vnni") ? multiply_rows<true> : multiply;
#endif
  // Reading the weight takes about as long as multiplying it by three more tokens.
  const std::int64_t per_strip = (args.left.rows + 3) * kStripRows * args.left.columns;
  at::parallel_for(0, ceil_div(args.right.rows, kStripRows),
                   ceil_div(kMultiplicationsWorthAThread, per_strip),
                   [&](std::int64_t begin, std::int64_t end) {
                     multiply(args, begin * kStripRows, end * kStripRows);
                   });
}

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
