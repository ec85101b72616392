#include "ops/sequence/arrangement.h"

#include <ATen/core/List.h>
#include <ATen/ops/_unsafe_view.h>

#include "ops/common/modes.h"
#include "ops/sequence/lengths.h"
#include "ops/sequence/tokens.h"

namespace torchqrnn::ops {
namespace {

/// Gathering copies the input and the output once more, and costs a few operator calls, which a GPU
/// feels sooner than it feels padding.
bool repays_gathering(std::int64_t padded, std::int64_t real, std::int64_t gate_features,
                      bool on_cpu) {
  const std::int64_t gates_worth_the_calls = on_cpu ? 1 << 14 : 1 << 23;
  const std::int64_t padding = padded - real;
  return padding >= padded / 4 && padding * gate_features >= gates_worth_the_calls &&
         real < std::numeric_limits<std::int32_t>::max();
}

}  // namespace

Arrangement::Arrangement(const Batch& batch, std::int64_t gate_features) : batch_(batch) {
  if (batch.packing) {
    arrange_packed();
    return;
  }
  check_sequence("input", batch.data);
  layout_.batch_first = batch.batch_first;
  sequences_ = layout_.rows(batch.data);
  if (is_given(batch.resets)) {
    layout_.resets = checked_resets(*batch.resets, batch.data);
  }
  if (batch.lengths_are_checked) {
    layout_.lengths = batch.lengths;
  } else if (is_given(batch.lengths)) {
    arrange_lengths(gate_features);
  }
}

void Arrangement::arrange_packed() {
  const at::Tensor& data = batch_.data;
  TORCH_CHECK_VALUE(!is_given(batch_.lengths),
                    "lengths must be None with a PackedSequence, which has its own");
  TORCH_CHECK_VALUE(!is_given(batch_.resets),
                    "resets must be None with a PackedSequence: pass a padded batch with lengths");
  const std::vector<std::int64_t> sizes = checked_batch_sizes(*batch_.packing, data);
  sequences_ = sizes.front();
  if (is_given(batch_.packing->sorted_indices)) {
    order_ = batch_.packing->sorted_indices->to(data.device());
    inverse_order_ = batch_.packing->unsorted_indices->to(data.device());
  }
  if (sizes.back() == sizes.front()) {
    return;
  }
  std::vector<std::int32_t> first_rows(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), first_rows.begin(), std::int64_t{0});
  std::vector<std::int64_t> lengths(sizes.front());
  auto end = sizes.end();
  for (std::int64_t sequence = 0; sequence < sizes.front(); ++sequence) {
    if (end[-1] <= sequence) {
      end = std::lower_bound(sizes.begin(), end, sequence, std::greater());
    }
    lengths[sequence] = end - sizes.begin();
  }
  layout_ = ragged_layout(lengths, data, [&](std::int32_t sequence, std::int32_t t, std::int32_t) {
    return first_rows[t] + sequence;
  });
}

void Arrangement::arrange_lengths(std::int64_t gate_features) {
  const at::Tensor& data = batch_.data;
  const at::Tensor lengths =
      inspected_lengths(*batch_.lengths, data, batch_.batch_first, "lengths");
  if (are_known(lengths, data) && is_concrete(data)) {
    const at::IntArrayRef values(lengths.const_data_ptr<std::int64_t>(), lengths.numel());
    const std::int64_t real = std::accumulate(values.begin(), values.end(), std::int64_t{0});
    const std::int64_t padded = data.size(0) * data.size(1);
    if (real == padded) {
      return;
    }
    if (repays_gathering(padded, real, gate_features, data.is_cpu())) {
      return gather_real_steps(values, real);
    }
  }
  layout_.lengths = kernel_lengths(lengths, data, batch_.batch_first);
}

void Arrangement::gather_real_steps(at::IntArrayRef lengths, std::int64_t total) {
  const at::Tensor& data = batch_.data;
  const std::int64_t step_stride = batch_.batch_first ? 1 : data.size(1);
  const std::int64_t sequence_stride = batch_.batch_first ? data.size(1) : 1;
  const std::int64_t kept = std::ssize(lengths) - std::ranges::count(lengths, 0);
  const at::Tensor staged = staging_vector(total + kept, at::kLong, data);
  auto* row = staged.data_ptr<std::int64_t>();
  std::int64_t* number = row + total;
  std::vector<std::int64_t> kept_lengths;
  for (std::int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    const std::int64_t length = lengths[sequence];
    for (std::int64_t t = 0; t < length; ++t) {
      *row++ = sequence * sequence_stride + t * step_stride;
    }
    if (length > 0) {
      *number++ = sequence;
      kept_lengths.push_back(length);
    }
  }
  const at::Tensor indices = upload(staged, data);
  rows_ = indices.slice(0, 0, total);
  if (kept < std::ssize(lengths)) {
    order_ = indices.slice(0, total);
  }
  const OptionalTensor resets = layout_.resets;
  layout_ = ragged_layout(kept_lengths, data,
                          [](std::int32_t, std::int32_t, std::int32_t token) { return token; });
  if (resets) {
    layout_.resets = resets->flatten().index_select(0, rows_).unsqueeze(1);
  }
}

at::Tensor Arrangement::input() const {
  const at::Tensor& data = batch_.data;
  if (batch_.packing) {
    return layout_.is_ragged() ? data.unsqueeze(1) : data.unflatten_symint(0, {-1, sequences_});
  }
  return rows_.defined() ? data.flatten(0, 1).index_select(0, rows_).unsqueeze(1) : data;
}

at::Tensor Arrangement::restore_output(const at::Tensor& output) const {
  // Never a view, so that detach_() works on it.
  if (batch_.packing) {
    return at::_unsafe_view_symint(output, {batch_.data.sym_size(0), output.sym_size(2)});
  }
  if (!rows_.defined()) {
    return output;
  }
  const at::IntArrayRef shape = batch_.data.sizes();
  // index_copy would keep the output for its backward.
  const at::Tensor padded = output.new_zeros({shape[0] * shape[1], output.size(2)})
                                .index_put_(c10::List<OptionalTensor>{rows_}, output.squeeze(1));
  return at::_unsafe_view(padded, {shape[0], shape[1], output.size(2)});
}

at::Tensor Arrangement::arrange_state(const at::Tensor& state) const {
  return order_.defined() ? state.index_select(1, order_) : state;
}

at::Tensor Arrangement::restore_state(const at::Tensor& state, const OptionalTensor& given) const {
  if (inverse_order_.defined()) {
    return state.index_select(1, inverse_order_);
  }
  if (!order_.defined()) {
    return state;
  }
  const at::Tensor before =
      is_given(given) ? given->to(state.scalar_type())
                      : state.new_zeros_symint({state.sym_size(0), sequences_, state.sym_size(2)});
  return before.index_copy(1, order_, state);
}

}  // namespace torchqrnn::ops
