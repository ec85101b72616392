// A PackedSequence: checking it, padding it and cutting it by sequence.
#pragma once

#include <tuple>
#include <vector>

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// All of a PackedSequence but its data.
struct Packing {
  at::Tensor batch_sizes;
  OptionalTensor sorted_indices{};
  OptionalTensor unsorted_indices{};
};

using OptionalTensors = std::optional<at::TensorList>;

/// From a PackedSequence's batch_sizes, alone or with both of its orders.
std::optional<Packing> as_packing(OptionalTensors parts);

std::vector<std::int64_t> read_batch_sizes(const at::Tensor& batch_sizes);

/// Checks the packing against the data. As nn.LSTM does, it trusts the values of indices on a GPU,
/// rather than wait for them.
std::vector<std::int64_t> checked_batch_sizes(const Packing& packing, const at::Tensor& data);

/// The packed rows, batch sizes and sorted indices of the original sequences [begin, end), on the
/// CPU.
std::tuple<at::Tensor, at::Tensor, at::Tensor> packed_range(const at::Tensor& batch_sizes,
                                                            const OptionalTensor& sorted_indices,
                                                            std::int64_t begin, std::int64_t end);

/// The data of consecutive ranges in the packed order again. `rows` are those of `packed_range`.
at::Tensor join_packed(at::TensorList data, at::TensorList rows);

}  // namespace torchqrnn::ops
