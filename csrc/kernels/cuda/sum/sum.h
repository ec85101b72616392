// Adds up the partial sums of a bias gradient, in a fixed order. ATen's sum would do, but on a host
// that has just woken up it takes longer to start than a small layer takes to run.
//
// A block has 32 threads for each of 16 columns. With 100 rows, thread 0 of a column adds rows 0,
// 32, 64 and 96, thread 1 adds rows 1, 33, 65 and 97, and so on. Thread 0 then adds the 32 sums.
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
