#include <ATen/EmptyTensor.h>

#include "ops/sequence/batch.h"

#ifdef TORCHQRNN_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchqrnn::ops {
namespace {

/// Gathering copies the input and the output once more, and costs a few operator calls. A GPU needs
/// far more padding than a CPU before skipping it repays those calls.
bool repays_gathering(std::int64_t padded, std::int64_t real, std::int64_t gate_features,
                      bool on_cpu) {
  const std::int64_t gates_worth_the_calls = on_cpu ? 1 << 14 : 1 << 23;
  const std::int64_t padding = padded - real;
  return padding >= padded / 4 && padding * gate_features >= gates_worth_the_calls &&
         real < std::numeric_limits<std::int32_t>::max();
}

/// CUDA sends this many bytes along with the command, which costs less than tracking pinned memory.
constexpr std::size_t kInlineBytes = 64 << 10;

/// Returns a vector on the host, to be filled and then uploaded to the device of `like`.
at::Tensor host_vector(std::int64_t size, at::ScalarType dtype, const at::Tensor& like) {
  const bool pinned = like.is_cuda() && size * c10::elementSize(dtype) > kInlineBytes;
  // This avoids the dispatcher, where torch.func would wrap the tensor and hide its memory.
  return at::detail::empty_cpu({size}, dtype, pinned);
}

/// Builds the tables of a ragged batch on the host, and uploads them in one piece.
///
/// The sequences have these positive lengths, and `place(sequence, t, token)` says where each step
/// is stored. `token` counts the steps of all sequences, end to end.
template <typename Place>
SequenceLayout ragged_layout(at::IntArrayRef lengths, const at::Tensor& like, const Place& place) {
  const std::int64_t total = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  TORCH_CHECK(total <= std::numeric_limits<std::int32_t>::max(),
              "a ragged batch must have fewer than 2^31 steps in all, got ", total);
  const at::Tensor on_host = host_vector(2 * total + std::ssize(lengths) + 1, at::kInt, like);
  auto* places = on_host.data_ptr<std::int32_t>();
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
  const at::Tensor tables = upload(on_host, like);
  return {.tokens = tables.as_strided({2, total}, {total, 1}),
          .bounds = tables.slice(0, 2 * total),
          .longest = lengths.empty() ? 0 : std::ranges::max(lengths)};
}

std::int32_t in_token_order(std::int32_t /*sequence*/, std::int32_t /*t*/, std::int32_t token) {
  return token;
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
  if (are_readable(lengths, data) && is_concrete(data)) {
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
  const at::Tensor on_host = host_vector(total + kept, at::kLong, data);
  auto* row = on_host.data_ptr<std::int64_t>();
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
  const at::Tensor indices = upload(on_host, data);
  rows_ = indices.slice(0, 0, total);
  if (kept < std::ssize(lengths)) {
    order_ = indices.slice(0, total);
  }
  const OptionalTensor resets = layout_.resets;
  layout_ = ragged_layout(kept_lengths, data, in_token_order);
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
  // The result must not be a view, or the caller could not call detach_() on it.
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

at::Tensor upload(const at::Tensor& vector, const at::Tensor& like) {
  // A graph would replay the upload from memory that has long been reused.
  TORCH_CHECK(!is_capturing(like),
              "a PackedSequence cannot be captured in a CUDA graph: pass lengths on the GPU");
  if (like.is_cpu()) {
    return vector;
  }
  at::Tensor uploaded = at::empty(vector.sizes(), like.options().dtype(vector.scalar_type()));
#ifdef TORCHQRNN_WITH_CUDA
  // Going through copy_ would double the time of a small upload.
  if (like.is_cuda() && vector.nbytes() <= kInlineBytes && is_concrete(uploaded)) {
    const c10::cuda::CUDAGuard guard(like.device());
    C10_CUDA_CHECK(cudaMemcpyAsync(uploaded.data_ptr(), vector.const_data_ptr(), vector.nbytes(),
                                   cudaMemcpyHostToDevice, c10::cuda::getCurrentCUDAStream()));
    return uploaded;
  }
#endif
  return uploaded.copy_(vector, /*non_blocking=*/true);
}

std::vector<std::int64_t> even_bounds(std::int64_t size, std::int64_t parts) {
  const std::int64_t count = std::clamp<std::int64_t>(size, 1, parts);
  std::vector<std::int64_t> bounds;
  for (std::int64_t part = 0; part <= count; ++part) {
    bounds.push_back((size * part + count - 1) / count);
  }
  return bounds;
}

}  // namespace torchqrnn::ops
