#include "ops/sequence/packing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/sequence/tokens.h"

namespace torchqrnn::ops {
namespace {

std::vector<std::int64_t> read_vector(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  if (is_concrete(dense)) {
    const auto* first = dense.const_data_ptr<std::int64_t>();
    return {first, first + dense.numel()};
  }
  // torch.func hands them out one by one. A compiler cannot, and breaks its graph here.
  std::vector<std::int64_t> values;
  for (std::int64_t index = 0; index < dense.sym_size(0); ++index) {
    values.push_back(dense[index].item<std::int64_t>());
  }
  return values;
}

bool are_inverse(const std::vector<std::int64_t>& sorted,
                 const std::vector<std::int64_t>& unsorted) {
  std::int64_t rank = 0;
  return std::ranges::all_of(sorted, [&](std::int64_t sequence) {
    return sequence >= 0 && sequence < std::ssize(unsorted) && unsorted[sequence] == rank++;
  });
}

at::Tensor as_tensor(const std::vector<std::int64_t>& values, const at::Tensor& like) {
  const at::Tensor staged = staging_vector(std::ssize(values), at::kLong, like);
  std::ranges::copy(values, staged.data_ptr<std::int64_t>());
  return upload(staged, like);
}

/// The original number of each sequence, longest first.
std::vector<std::int64_t> read_order(const OptionalTensor& sorted_indices, std::int64_t batch) {
  if (is_given(sorted_indices)) {
    const at::Tensor order = sorted_indices->cpu();
    TORCH_CHECK(order.scalar_type() == at::kLong && order.dim() == 1 &&
                    order.msort().equal(at::arange(batch, order.options())),
                "sorted_indices must be an int64 permutation of the ", batch, " sequences");
    return read_vector(order);
  }
  std::vector<std::int64_t> ranks(batch);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// The padded batch in its original order, its lengths, and the row of the flattened batch that
/// each packed row went to. Only layers that a user replaced or hooked need it.
std::tuple<at::Tensor, at::Tensor, at::Tensor> unpack(const at::Tensor& data,
                                                      const at::Tensor& batch_sizes,
                                                      const OptionalTensor& sorted_indices,
                                                      bool batch_first) {
  const std::vector<std::int64_t> sizes = checked_batch_sizes({batch_sizes}, data);
  const std::int64_t steps = std::ssize(sizes);
  const std::int64_t batch = sizes.front();
  const std::vector<std::int64_t> order = read_order(sorted_indices, batch);
  std::vector<std::int64_t> lengths(batch);
  std::vector<std::int64_t> places;
  for (std::int64_t t = 0; t < steps; ++t) {
    for (const std::int64_t sequence : at::IntArrayRef(order).slice(0, sizes[t])) {
      places.push_back(batch_first ? sequence * steps + t : t * batch + sequence);
      ++lengths[sequence];
    }
  }
  const at::Tensor rows = as_tensor(places, data);
  const at::Tensor padded =
      data.new_zeros({steps * batch, data.size(1)}).index_copy_(0, rows, data);
  return {padded.view({batch_first ? batch : steps, batch_first ? steps : batch, data.size(1)}),
          as_tensor(lengths, data), rows};
}

}  // namespace

std::optional<Packing> as_packing(OptionalTensors parts) {
  if (!parts) {
    return std::nullopt;
  }
  TORCH_CHECK(parts->size() == 1 || parts->size() == 3, "packing must hold 1 tensor or 3, got ",
              parts->size());
  return parts->size() == 1 ? Packing{(*parts)[0]} : Packing{(*parts)[0], (*parts)[1], (*parts)[2]};
}

std::vector<std::int64_t> read_batch_sizes(const at::Tensor& batch_sizes) {
  TORCH_CHECK(batch_sizes.dim() == 1 && batch_sizes.scalar_type() == at::kLong &&
                  batch_sizes.is_cpu() && batch_sizes.sym_size(0) > 0,
              "batch_sizes must be a non-empty int64 vector on the CPU");
  std::vector<std::int64_t> sizes = read_vector(batch_sizes);
  // A loop without an exit is vectorised. The sign of any size or any drop shows a fault.
  auto signs = static_cast<std::uint64_t>(sizes.front());
  for (std::size_t t = 1; t < sizes.size(); ++t) {
    const auto size = static_cast<std::uint64_t>(sizes[t]);
    signs |= size | (static_cast<std::uint64_t>(sizes[t - 1]) - size);
  }
  TORCH_CHECK(sizes.back() > 0 && static_cast<std::int64_t>(signs) >= 0,
              "batch_sizes must be positive and must not grow");
  return sizes;
}

std::vector<std::int64_t> checked_batch_sizes(const Packing& packing, const at::Tensor& data) {
  std::vector<std::int64_t> sizes = read_batch_sizes(packing.batch_sizes);
  check_floating("input", data);
  TORCH_CHECK(data.dim() == 2, "a packed input must have 2 dimensions, got ", data.dim());
  check_shape("a packed input", data,
              {std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}), data.sym_size(1)});
  if (is_given(packing.sorted_indices)) {
    const at::Tensor& sorted = *packing.sorted_indices;
    const at::Tensor unsorted = packing.unsorted_indices.value_or(at::Tensor());
    check_tensor("sorted_indices", sorted, {sizes.front()}, at::kLong, sorted);
    check_tensor("unsorted_indices", unsorted, {sizes.front()}, at::kLong, sorted);
    TORCH_CHECK(!sorted.is_cpu() || are_inverse(read_vector(sorted), read_vector(unsorted)),
                "sorted_indices must be an int64 permutation of the ", sizes.front(),
                " sequences, and unsorted_indices its inverse");
  }
  return sizes;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> packed_range(const at::Tensor& batch_sizes,
                                                            const OptionalTensor& sorted_indices,
                                                            std::int64_t begin, std::int64_t end) {
  const std::vector<std::int64_t> sizes = read_batch_sizes(batch_sizes);
  const std::vector<std::int64_t> order = read_order(sorted_indices, sizes.front());
  std::vector<std::int64_t> ranks;
  std::vector<std::int64_t> own_order;
  for (std::int64_t rank = 0; rank < std::ssize(order); ++rank) {
    if (begin <= order[rank] && order[rank] < end) {
      ranks.push_back(rank);
      own_order.push_back(order[rank] - begin);
    }
  }
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> own_sizes;
  std::int64_t first_row = 0;
  for (const std::int64_t size : sizes) {
    ranks.erase(std::ranges::lower_bound(ranks, size), ranks.end());
    for (const std::int64_t rank : ranks) {
      rows.push_back(first_row + rank);
    }
    if (!ranks.empty()) {
      own_sizes.push_back(std::ssize(ranks));
    }
    first_row += size;
  }
  return {as_tensor(rows, batch_sizes), as_tensor(own_sizes, batch_sizes),
          as_tensor(own_order, batch_sizes)};
}

at::Tensor join_packed(at::TensorList data, at::TensorList rows) {
  return at::cat(data).index_select(0, at::cat(rows).argsort().to(data[0].device()));
}

TORCH_LIBRARY_IMPL(torchqrnn, CompositeImplicitAutograd, library) {
  library.impl("_unpack", TORCH_FN(unpack));
  library.impl("_packed_range", TORCH_FN(packed_range));
}

}  // namespace torchqrnn::ops
