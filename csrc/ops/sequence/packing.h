// Moves between a PackedSequence and a padded batch by indexing, with no loop over sequences.
#pragma once

#include <tuple>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// The padded batch in its original order, its lengths, and the row of the flattened batch that
/// each packed row went to.
std::tuple<at::Tensor, at::Tensor, at::Tensor> unpack(const at::Tensor& data,
                                                      const at::Tensor& batch_sizes,
                                                      const OptionalTensor& sorted_indices,
                                                      bool batch_first);

inline at::Tensor repack(const at::Tensor& padded, const at::Tensor& rows) {
  return padded.flatten(0, 1).index_select(0, rows);
}

/// The packed rows, batch sizes and sorted indices of the original sequences [begin, end), on the
/// CPU.
std::tuple<at::Tensor, at::Tensor, at::Tensor> packed_range(const at::Tensor& batch_sizes,
                                                            const OptionalTensor& sorted_indices,
                                                            std::int64_t begin, std::int64_t end);

}  // namespace torchqrnn::ops
