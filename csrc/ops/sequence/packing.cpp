#include "ops/sequence/packing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/common/dispatch.h"

namespace torchqrnn::ops {
namespace {

/// Where each packed row belongs. All of it is on the CPU.
struct PackedLayout {
  at::Tensor order;      ///< The original sequences, longest first.
  at::Tensor present;    ///< (T, B) in that order: whether the sequence has the step.
  at::Tensor steps;      ///< Per row.
  at::Tensor sequences;  ///< Per row, in the original numbering.

  PackedLayout(const at::Tensor& batch_sizes, const OptionalTensor& sorted_indices) {
    TORCH_CHECK(batch_sizes.dim() == 1 && batch_sizes.scalar_type() == at::kLong &&
                    batch_sizes.is_cpu() && batch_sizes.sym_size(0) > 0,
                "batch_sizes must be a non-empty int64 vector on the CPU");
    const auto batch = batch_sizes[0].item<std::int64_t>();
    TORCH_CHECK(
        batch_sizes[-1].item<std::int64_t>() > 0 && (batch_sizes.diff() <= 0).all().item<bool>(),
        "batch_sizes must be positive and must not grow");
    const at::Tensor ranks = at::arange(batch, batch_sizes.options());
    order = ranks;
    if (is_given(sorted_indices)) {
      order = sorted_indices->cpu();
      TORCH_CHECK(
          order.scalar_type() == at::kLong && order.dim() == 1 && order.msort().equal(ranks),
          "sorted_indices must be an int64 permutation of the ", batch, " sequences");
    }
    present = ranks < batch_sizes.unsqueeze(1);
    const at::Tensor positions = present.nonzero();
    steps = positions.select(1, 0);
    sequences = order.index_select(0, positions.select(1, 1));
  }
};

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> unpack(const at::Tensor& data,
                                                      const at::Tensor& batch_sizes,
                                                      const OptionalTensor& sorted_indices,
                                                      bool batch_first) {
  check_floating("input", data);
  TORCH_CHECK(data.dim() == 2, "a packed input must have 2 dimensions, got ", data.dim());
  const PackedLayout layout(batch_sizes, sorted_indices);
  check_shape("a packed input", data, {layout.steps.size(0), data.sym_size(1)});
  const std::int64_t steps = layout.present.size(0);
  const std::int64_t batch = layout.present.size(1);
  const auto upload = [&](const at::Tensor& tensor) {
    return tensor.to(data.device(), at::kLong, /*non_blocking=*/true);
  };
  const at::Tensor rows = upload(batch_first ? layout.sequences * steps + layout.steps
                                             : layout.steps * batch + layout.sequences);
  const at::Tensor padded =
      data.new_zeros({steps * batch, data.size(1)}).index_copy_(0, rows, data);
  return {padded.view({batch_first ? batch : steps, batch_first ? steps : batch, data.size(1)}),
          upload(layout.order.scatter(0, layout.order, layout.present.sum(0))), rows};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> packed_range(const at::Tensor& batch_sizes,
                                                            const OptionalTensor& sorted_indices,
                                                            std::int64_t begin, std::int64_t end) {
  const PackedLayout layout(batch_sizes, sorted_indices);
  const auto inside = [&](const at::Tensor& sequences) {
    return (sequences >= begin).logical_and(sequences < end);
  };
  const at::Tensor sizes = layout.present.logical_and(inside(layout.order)).sum(1);
  return {inside(layout.sequences).nonzero().squeeze(1), sizes.masked_select(sizes > 0),
          layout.order.masked_select(inside(layout.order)) - begin};
}

// Their sizes depend on data, so the compiler breaks its graph here, as it does for nn.LSTM.
TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.def(
      "_unpack(Tensor data, Tensor batch_sizes, Tensor? sorted_indices, bool batch_first) -> "
      "(Tensor, Tensor, Tensor)",
      TORCH_FN(unpack));
  library.def(
      "_packed_range(Tensor batch_sizes, Tensor? sorted_indices, int begin, int end) -> "
      "(Tensor, Tensor, Tensor)",
      TORCH_FN(packed_range));
}

}  // namespace torchqrnn::ops
