#include "parallel/shards.h"

#include <torch/nn/modules/rnn.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/quasi.h>

#include "ops/sequence/packing.h"
#include "parallel/replicas.h"
#include "parallel/rule.h"

namespace torchqrnn::parallel::detail {
namespace {

using torch::nn::GRU;
using torch::nn::LSTM;
using torch::nn::RNN;

template <typename... Recurrent>
struct Kinds {
  static std::optional<bool> batch_first(const torch::nn::Module& module) {
    std::optional<bool> found;
    const auto look = [&](const auto* own) { found = own ? own->options.batch_first() : found; };
    (look(module.as<Recurrent>()), ...);
    return found;
  }

  /// A subclass may take and return anything.
  static bool hold(const torch::nn::Module& module) {
    return ((typeid(module) == typeid(typename Recurrent::Impl)) || ...);
  }
};

using Recurrent =
    Kinds<QRNN, QRNNLayer, DropInLSTM, QuasiLSTM, QuasiGRU, QRNNDecoder, LSTM, GRU, RNN>;

bool first_batch_first(const torch::nn::Module& root) {
  for (const ModulePointer& module : root.modules()) {
    if (const std::optional<bool> found = Recurrent::batch_first(*module)) {
      return *found;
    }
  }
  return false;
}

}  // namespace

Splitter::Splitter(ModulePointer module, const DataParallelOptions& options)
    : module(std::move(module)),
      batch_first(options.batch_first().value_or(first_batch_first(*this->module))),
      is_bare(Recurrent::hold(*this->module) &&
              Recurrent::batch_first(*this->module) == batch_first) {}

Splitter::Splitter(ModulePointer module, const DataParallelOptions& options,
                   const at::Tensor& input)
    : Splitter(std::move(module), options) {
  const bool takes_unbatched =
      Kinds<DropInLSTM, QuasiLSTM, QuasiGRU, LSTM, GRU, RNN>::batch_first(*this->module)
          .has_value();
  is_batched = input.dim() >= (takes_unbatched ? 3 : 2);
  if (is_batched) {
    by_row = input.movedim(batch_first ? 0 : 1, 0);
    batch = by_row.size(0);
  }
}

Splitter::Splitter(ModulePointer module, const DataParallelOptions& options,
                   const PackedSequence& input)
    : Splitter(std::move(module), options) {
  packed_input = input;
  batch = input.batch_sizes()[0].item<std::int64_t>();
  by_row = at::arange(batch);
}

bool Splitter::is_whole(const Shard& shard) const {
  return !shard.is_for_probe && std::ssize(shard.rows) == batch;
}

std::optional<std::int64_t> Splitter::known_dim(const at::Tensor& tensor,
                                                std::size_t position) const {
  if (position > 0 && !is_bare) {
    return std::nullopt;
  }
  const bool is_sequence = position == 0 ||
                           (position == 1 && module->as<QRNNDecoder>() != nullptr) ||
                           (tensor.defined() && tensor.scalar_type() == at::kBool);
  return (is_sequence ? !batch_first : tensor.dim() > 2) ? 1 : 0;
}

bool Splitter::is_per_sequence(std::int64_t entries, at::TensorList tensors,
                               std::size_t position) const {
  const auto has_batch = [&](const at::Tensor& tensor) {
    return (tensor.dim() > 0 && tensor.size(0) == batch) ||
           (tensor.dim() > 1 && tensor.size(1) == batch);
  };
  if (entries == batch && !tensors.empty() && std::ranges::all_of(tensors, has_batch)) {
    throw Ambiguous(position);
  }
  return entries == batch;
}

at::Tensor Splitter::placed(const at::Tensor& tensor, const Shard& shard) {
  return tensor.to(shard.device, /*non_blocking=*/false, /*copy=*/shard.is_for_probe);
}

at::Tensor Splitter::tensor_piece(const at::Tensor& tensor, const Shard& shard,
                                  std::size_t position, std::optional<std::int64_t> known) const {
  if (!tensor.defined() || tensor.dim() == 0 || is_whole(shard)) {
    return tensor.defined() ? placed(tensor, shard) : tensor;
  }
  const std::optional<std::int64_t> dim =
      argument_dim(c10::str("argument ", position), tensor.sizes().vec(), batch, known);
  if (!dim) {
    throw Ambiguous(position);
  }
  const at::Tensor piece =
      shard.is_for_probe ? tensor.index_select(*dim, at::tensor(shard.rows).to(tensor.device()))
                         : tensor.narrow(*dim, shard.rows[0], std::ssize(shard.rows));
  // A model may view() its input.
  return placed(tensor.is_contiguous() ? piece.contiguous() : piece, shard);
}

PackedSequence Splitter::packed_piece(const PackedSequence& packed, const Shard& shard) const {
  if (is_whole(shard)) {
    return with_data(packed, placed(packed.data(), shard));
  }
  argument_dim("each PackedSequence", {packed.batch_sizes()[0].item<std::int64_t>()}, batch, 0);
  if (shard.is_for_probe) {
    const auto [padded, lengths] = torch::nn::utils::rnn::pad_packed_sequence(packed);
    return torch::nn::utils::rnn::pack_padded_sequence(
        tensor_piece(padded, shard, 0, 1), lengths.index_select(0, at::tensor(shard.rows)),
        /*batch_first=*/false, /*enforce_sorted=*/false);
  }
  const auto [rows, batch_sizes, order] = ops::packed_range(
      packed.batch_sizes(), packed.sorted_indices(), shard.rows.front(), shard.rows.back() + 1);
  const at::Tensor data = packed.data().index_select(0, rows.to(packed.data().device()));
  return PackedSequence(data.to(shard.device), batch_sizes, order.to(shard.device));
}

at::Tensor Joiner::join_leaves(const std::vector<at::Tensor>& pieces) {
  const std::size_t index = leaves++;
  if (!join(c10::fmap(pieces, [](const at::Tensor& piece) { return piece.defined(); }))) {
    return {};
  }
  const auto moved = c10::fmap(pieces, [&](const at::Tensor& piece) { return piece.to(device); });
  if (std::ranges::all_of(moved, [](const at::Tensor& piece) { return piece.dim() == 0; })) {
    return splitter.is_batched ? at::stack(moved) : moved[0];
  }
  if (moved.size() == 1) {
    return moved[0];
  }
  TORCH_CHECK_VALUE(stated.size() <= 1 || index < stated.size(),
                    "output_dims must have 1 entry or one for each tensor of the result, got ",
                    stated.size());
  const Dims::key_type key(index, moved[0].dim());
  const auto shapes = c10::fmap(moved, [](const at::Tensor& piece) { return piece.sizes().vec(); });
  found[key] = result_dim(
      c10::str("result ", index), shapes, sizes,
      stated.empty() ? std::nullopt : std::optional(stated[stated.size() == 1 ? 0 : index]),
      probed.contains(key) ? std::optional(probed[key]) : std::nullopt);
  sizes_coincide = sizes_coincide || std::ranges::count(shapes[0], sizes[0]) > 1;
  return at::cat(moved, found[key]);
}

PackedSequence Joiner::join_leaves(const std::vector<PackedSequence>& pieces) {
  ++leaves;
  if (pieces.size() == 1 || is_for_probe) {
    return with_data(pieces[0], pieces[0].data().to(device));
  }
  const std::optional<PackedSequence>& input = splitter.packed_input;
  std::vector<at::Tensor> data;
  std::vector<at::Tensor> all_rows;
  const char* const refusal =
      "a module may return a PackedSequence only if it is packed as its input is";
  TORCH_CHECK(input, refusal);
  std::int64_t begin = 0;
  for (std::size_t shard = 0; shard < sizes.size(); begin += sizes[shard++]) {
    const auto [rows, batch_sizes, order] = ops::packed_range(
        input->batch_sizes(), input->sorted_indices(), begin, begin + sizes[shard]);
    const at::Tensor& sorted = pieces[shard].sorted_indices();
    TORCH_CHECK(pieces[shard].batch_sizes().equal(batch_sizes) &&
                    order.equal(sorted.defined() ? sorted.cpu() : at::arange(order.numel())),
                refusal);
    data.push_back(pieces[shard].data().to(device));
    all_rows.push_back(rows);
  }
  return with_data(*input, ops::join_packed(data, all_rows));
}

}  // namespace torchqrnn::parallel::detail
