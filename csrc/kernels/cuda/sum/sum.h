// Adds up the blocks' parts of a bias gradient, in a fixed order. On a host that has just woken up,
// ATen's sum takes longer to start than a small layer takes to run.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace torchqrnn::kernels::cuda {

/// A block takes 16 columns alone, so it suits few rows.
inline constexpr std::int64_t kMostSummedRows = 4096;

/// From a contiguous (rows, columns) matrix to one row.
void launch_row_sum(const float* matrix, float* sums, int rows, std::int64_t columns,
                    cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
