#include "ops/sequence/batch.h"

namespace torchqrnn::ops {
namespace {

std::vector<std::int64_t> read_vector(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  if (is_concrete(dense)) {
    const auto* first = dense.const_data_ptr<std::int64_t>();
    return {first, first + dense.numel()};
  }
  // torch.func hands the values out one by one. A compiler cannot, and breaks its graph here.
  std::vector<std::int64_t> values;
  for (std::int64_t index = 0; index < dense.sym_size(0); ++index) {
    values.push_back(dense[index].item<std::int64_t>());
  }
  return values;
}

std::vector<std::int64_t> read_batch_sizes(const at::Tensor& batch_sizes) {
  TORCH_CHECK(batch_sizes.dim() == 1 && batch_sizes.scalar_type() == at::kLong &&
                  batch_sizes.is_cpu() && batch_sizes.sym_size(0) > 0,
              "batch_sizes must be a non-empty int64 vector on the CPU");
  std::vector<std::int64_t> sizes = read_vector(batch_sizes);
  // A negative size or a growing one sets the sign bit. Without an early exit, the loop vectorises.
  auto signs = static_cast<std::uint64_t>(sizes.front());
  for (std::size_t t = 1; t < sizes.size(); ++t) {
    const auto size = static_cast<std::uint64_t>(sizes[t]);
    signs |= size | (static_cast<std::uint64_t>(sizes[t - 1]) - size);
  }
  TORCH_CHECK(sizes.back() > 0 && static_cast<std::int64_t>(signs) >= 0,
              "batch_sizes must be positive and must not grow");
  return sizes;
}

bool are_inverse(const std::vector<std::int64_t>& sorted,
                 const std::vector<std::int64_t>& unsorted) {
  std::int64_t rank = 0;
  return std::ranges::all_of(sorted, [&](std::int64_t sequence) {
    return sequence >= 0 && sequence < std::ssize(unsorted) && unsorted[sequence] == rank++;
  });
}

/// Where the rows of a PackedSequence's data come from. All three are on the CPU.
struct PackedRows {
  at::Tensor order;      ///< The original number of each sequence, longest first.
  at::Tensor steps;      ///< The step of each row.
  at::Tensor sequences;  ///< The original number of each row's sequence.

  explicit PackedRows(const Packing& packing) {
    const at::Tensor& sizes = packing.batch_sizes;
    const at::Tensor numbers = at::arange(read_batch_sizes(sizes).front(), sizes.options());
    order = is_given(packing.sorted_indices) ? packing.sorted_indices->cpu() : numbers;
    TORCH_CHECK(
        order.scalar_type() == at::kLong && order.dim() == 1 && order.msort().equal(numbers),
        "sorted_indices must be an int64 permutation of the ", numbers.numel(), " sequences");
    steps = at::repeat_interleave(sizes);
    const at::Tensor first_rows = (sizes.cumsum(0) - sizes).index_select(0, steps);
    sequences = order.index_select(0, at::arange(steps.numel(), sizes.options()) - first_rows);
  }
};

/// Returns the padded batch in its original order, its lengths, and the row of the flattened batch
/// that each packed row went to. Only the plain route needs a padded batch.
std::tuple<at::Tensor, at::Tensor, at::Tensor> unpack(const at::Tensor& data,
                                                      const at::Tensor& batch_sizes,
                                                      const OptionalTensor& sorted_indices,
                                                      bool batch_first) {
  const std::int64_t batch = checked_batch_sizes({batch_sizes}, data).front();
  const std::int64_t steps = batch_sizes.numel();
  const PackedRows packed({batch_sizes, sorted_indices});
  const at::Tensor rows = upload(batch_first ? packed.sequences * steps + packed.steps
                                             : packed.steps * batch + packed.sequences,
                                 data);
  const at::Tensor padded =
      data.new_zeros({steps * batch, data.size(1)}).index_copy_(0, rows, data);
  return {padded.view({batch_first ? batch : steps, batch_first ? steps : batch, data.size(1)}),
          upload(packed.sequences.bincount(), data), rows};
}

}  // namespace

c10::SymInt Batch::sequences() const {
  return packing ? read_batch_sizes(packing->batch_sizes).front()
                 : data.sym_size(batch_first ? 0 : 1);
}

std::optional<Packing> as_packing(OptionalTensors parts) {
  if (!parts) {
    return std::nullopt;
  }
  TORCH_CHECK(parts->size() == 1 || parts->size() == 3, "packing must hold 1 tensor or 3, got ",
              parts->size());
  return parts->size() == 1 ? Packing{(*parts)[0]} : Packing{(*parts)[0], (*parts)[1], (*parts)[2]};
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

PackedRange packed_range(const Packing& whole, std::int64_t begin, std::int64_t end) {
  const PackedRows packed(whole);
  const auto in_range = [&](const at::Tensor& sequences) {
    return (sequences >= begin).logical_and(sequences < end).nonzero().squeeze(1);
  };
  const at::Tensor rows = in_range(packed.sequences);
  const at::Tensor order = packed.order.index_select(0, in_range(packed.order)) - begin;
  return {rows, {packed.steps.index_select(0, rows).bincount(), order, order.argsort()}};
}

at::Tensor join_packed(at::TensorList data, at::TensorList rows) {
  return at::cat(data).index_select(0, at::cat(rows).argsort().to(data[0].device()));
}

TORCH_LIBRARY_IMPL(torchqrnn, CompositeImplicitAutograd, library) {
  library.impl("_unpack", TORCH_FN(unpack));
}

}  // namespace torchqrnn::ops
