#include "kernels/arrays.h"
#include "kernels/cuda/sum/sum.h"

namespace torchqrnn::kernels::cuda {
namespace {

constexpr int kColumns = 16;
constexpr int kRowsAtOnce = 32;

__global__ void sum_rows(const float* __restrict__ matrix, float* sums, int rows,
                         std::int64_t columns) {
  __shared__ float parts[kRowsAtOnce][kColumns];
  const std::int64_t column = std::int64_t{blockIdx.x} * kColumns + threadIdx.x;
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (int row = threadIdx.y; row < rows; row += kRowsAtOnce) {
      sum += matrix[row * columns + column];
    }
  }
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y == 0 && column < columns) {
    for (int part = 1; part < kRowsAtOnce; ++part) {
      sum += parts[part][threadIdx.x];
    }
    sums[column] = sum;
  }
}

}  // namespace

void launch_row_sum(const float* matrix, float* sums, int rows, std::int64_t columns,
                    cudaStream_t stream) {
  sum_rows<<<ceil_div(columns, kColumns), dim3(kColumns, kRowsAtOnce), 0, stream>>>(matrix, sums,
                                                                                    rows, columns);
}

}  // namespace torchqrnn::kernels::cuda
