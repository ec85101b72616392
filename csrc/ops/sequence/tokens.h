// Builds the layout of a ragged batch on the host, and sends it to the device in one piece.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// A vector to fill on the host, from which an upload to the device of `like` does not wait.
at::Tensor staging_vector(std::int64_t size, at::ScalarType dtype, const at::Tensor& like);

at::Tensor upload(const at::Tensor& staged, const at::Tensor& like);

/// The sequences have these positive lengths, and `place(sequence, t, token)` says where each step
/// is stored. `token` counts the steps of all sequences, end to end.
template <typename Place>
SequenceLayout ragged_layout(at::IntArrayRef lengths, const at::Tensor& like, const Place& place) {
  const std::int64_t total = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  TORCH_CHECK(total <= std::numeric_limits<std::int32_t>::max(),
              "a ragged batch must have fewer than 2^31 steps in all, got ", total);
  const at::Tensor staged = staging_vector(2 * total + std::ssize(lengths) + 1, at::kInt, like);
  auto* places = staged.data_ptr<std::int32_t>();
  std::int32_t* owners = places + total;
  std::int32_t* bounds = owners + total;
  bounds[0] = 0;
  for (std::int32_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    const std::int32_t first = bounds[sequence];
    const auto length = static_cast<std::int32_t>(lengths[sequence]);
    for (std::int32_t t = 0; t < length; ++t) {
      places[first + t] = place(sequence, t, first + t);
    }
    std::fill_n(owners + first, length, sequence);
    bounds[sequence + 1] = first + length;
  }
  // Integers have no gradient, and tracking their views is a cost that a small batch feels.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor tables = upload(staged, like);
  return {.tokens = tables.as_strided({2, total}, {total, 1}),
          .bounds = tables.slice(0, 2 * total),
          .longest = lengths.empty() ? 0 : std::ranges::max(lengths)};
}

/// Some consecutive tokens of a ragged batch, as a ragged batch of their own that is stored in
/// order.
struct TokenRange {
  SequenceLayout layout;
  at::Tensor places;  ///< Where the whole batch stores them.
  std::int64_t first_sequence;
};

/// For a batch on the CPU, without resets.
TokenRange token_range(const SequenceLayout& whole, std::int64_t first, std::int64_t count);

}  // namespace torchqrnn::ops
