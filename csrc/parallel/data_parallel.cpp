#include <ATen/ThreadLocalState.h>
#include <torch/cuda.h>
#include <torch/nn/modules/rnn.h>
#include <torchqrnn/torchqrnn.h>

#include <future>

#include "nn/common.h"

namespace torchqrnn::parallel::detail {

namespace {

using ModulePointer = std::shared_ptr<torch::nn::Module>;

/// Returns the batch dimension of the module's input, if it is one of these layers. A subclass does
/// not count, since it may take and return anything.
template <typename... Layer>
std::optional<std::int64_t> batch_dim_if_one_of(const torch::nn::Module& module) {
  std::optional<std::int64_t> dim;
  ((dim = typeid(module) == typeid(typename Layer::Impl)
              ? std::optional<std::int64_t>(module.as<Layer>()->options.batch_first() ? 0 : 1)
              : dim),
   ...);
  return dim;
}

at::Device device_of(const torch::nn::Module& module) {
  const std::vector<at::Tensor> parameters = module.parameters();
  return parameters.empty() ? at::kCPU : parameters[0].device();
}

std::vector<at::Device> default_devices(const torch::nn::Module& module) {
  if (!device_of(module).is_cuda()) {
    return {device_of(module)};
  }
  std::vector<at::Device> devices;
  while (std::cmp_less(devices.size(), torch::cuda::device_count())) {
    devices.emplace_back(at::kCUDA, static_cast<at::DeviceIndex>(devices.size()));
  }
  return devices;
}

/// Returns a clone whose parameters are differentiable copies of the module's.
ModulePointer replicate(const torch::nn::Module& module, at::Device device) {
  const torchqrnn::detail::SkipInitialization skip;
  const ModulePointer replica = module.clone(device);
  if (at::GradMode::is_enabled()) {
    const auto originals = module.named_parameters();
    for (const auto& parameter : replica->named_parameters()) {
      // A tied parameter comes up twice.
      if (parameter->defined() && parameter->is_leaf()) {
        parameter->requires_grad_(false).copy_(originals[parameter.key()]);
      }
    }
  }
  return replica;
}

bool has_dim(const at::Tensor& tensor, std::int64_t dim) {
  return dim >= -tensor.dim() && dim < tensor.dim();
}

std::int64_t sequences_of(const Leaf& packed) {
  return packed.batch_sizes[0].item<std::int64_t>();
}

}  // namespace

Leaf Split::cut(const Leaf& leaf, std::int64_t dim, std::size_t shard,
                std::string_view name) const {
  const at::Tensor& data = leaf.data;
  if (leaf.batch_sizes.defined()) {
    TORCH_CHECK_VALUE(sequences_of(leaf) == bounds.back(), name, " must have a batch of ",
                      bounds.back(), ", got a PackedSequence of ", sequences_of(leaf));
    const auto [rows, packing] = ops::packed_range({leaf.batch_sizes, leaf.sorted_indices},
                                                   bounds[shard], bounds[shard + 1]);
    return {data.index_select(0, rows.to(data.device())), packing.batch_sizes,
            *packing.sorted_indices};
  }
  TORCH_CHECK_VALUE(has_dim(data, dim) && data.size(dim) == bounds.back(), name,
                    " must have a batch of ", bounds.back(), " in dimension ", dim, ", got shape ",
                    data.sizes(), ". Check batch_first and input_dims.");
  const at::Tensor piece = data.slice(dim, bounds[shard], bounds[shard + 1]);
  // A model may view() its input.
  return {data.is_contiguous() ? piece.contiguous() : piece};
}

Leaf Split::join(const std::vector<Leaf>& pieces, std::optional<std::int64_t> dim,
                 std::string_view name) const {
  const auto data = c10::fmap(pieces, [](const Leaf& piece) { return piece.data; });
  if (data[0].defined() && std::ranges::count(data, 0, &at::Tensor::dim) == std::ssize(data)) {
    return {at::stack(data)};
  }
  if (count() == 1 || !data[0].defined()) {
    return pieces[0];
  }
  if (pieces[0].batch_sizes.defined()) {
    std::vector<at::Tensor> rows;
    for (const Leaf& piece : pieces) {
      const auto range = input.batch_sizes.defined()
                             ? ops::packed_range({input.batch_sizes, input.sorted_indices},
                                                 bounds[rows.size()], bounds[rows.size() + 1])
                             : ops::PackedRange();
      const at::Tensor order = piece.sorted_indices.defined() ? piece.sorted_indices.cpu()
                                                              : at::arange(sequences_of(piece));
      TORCH_CHECK_VALUE(range.rows.defined() &&
                            piece.batch_sizes.equal(range.packing.batch_sizes) &&
                            order.equal(*range.packing.sorted_indices),
                        "A PackedSequence is joined only if it is packed as its input is. Return ",
                        name, " padded, and name its batch in output_dims.");
      rows.push_back(range.rows);
    }
    return {ops::join_packed(data, rows), input.batch_sizes, input.sorted_indices};
  }
  TORCH_CHECK_VALUE(dim, "DataParallel was not told where ", name, ", of shape ", data[0].sizes(),
                    " in a shard, has its batch. Add output_dims=DIM, or in C++ output_dims(DIM), "
                    "or give each tensor of the result a dimension.");
  for (std::size_t shard = 0; shard < count(); ++shard) {
    const std::int64_t batch = bounds[shard + 1] - bounds[shard];
    at::DimVector expected(data[0].sizes());
    if (has_dim(data[0], *dim)) {
      expected[c10::maybe_wrap_dim(*dim, data[0].dim())] = batch;
    }
    TORCH_CHECK_VALUE(has_dim(data[0], *dim) && data[shard].sizes() == at::IntArrayRef(expected),
                      "output_dims puts the batch of ", name, " in dimension ", *dim,
                      ", and the other sizes must agree between devices, but a batch of ", batch,
                      " gave shape ", data[shard].sizes());
  }
  return {at::cat(data, *dim)};
}

Shards::Shards(ModulePointer module, const DataParallelOptions& options, const Leaf& first)
    : Split{.input = first},
      module_(std::move(module)),
      options_(options),
      devices_(options.devices().empty() ? default_devices(*module_) : options.devices()),
      layer_dim_(batch_dim_if_one_of<QRNN, QRNNLayer, DropInLSTM, QuasiLSTM, QuasiGRU, QRNNDecoder,
                                     torch::nn::LSTM, torch::nn::GRU, torch::nn::RNN>(*module_)),
      batch_dim_(options.batch_first().value_or(layer_dim_ == 0) ? 0 : 1) {
  TORCH_CHECK_VALUE(layer_dim_.value_or(batch_dim_) == batch_dim_,
                    "batch_first contradicts the layer's own option. Leave it out.");
  // A bare layer's input is unbatched if it has two dimensions, and refused by it otherwise.
  if (input.batch_sizes.defined()) {
    bounds = ops::even_bounds(sequences_of(input), std::ssize(devices_));
  } else if (devices_.size() > 1 && (!layer_dim_ || input.data.dim() == 3)) {
    TORCH_CHECK_VALUE(layer_dim_ || options.batch_first(),
                      "data_parallel was not told where the first argument has its batch. Add "
                      "batch_first(true) for dimension 0, or batch_first(false) for dimension 1.");
    TORCH_CHECK_VALUE(has_dim(input.data, batch_dim_), "batch_first puts the batch in dimension ",
                      batch_dim_, ", but the first argument has shape ", input.data.sizes());
    bounds = ops::even_bounds(input.data.size(batch_dim_), std::ssize(devices_));
  }
}

/// Returns nothing for an argument that each replica gets whole.
std::optional<std::int64_t> Shards::stated_dim(std::size_t position) const {
  if (count() == 1) {
    return std::nullopt;
  }
  TORCH_CHECK_VALUE(position <= options_.input_dims().size(),
                    "data_parallel was not told where argument ", position,
                    " has its batch. Add input_dims({...}) with an entry for each argument after "
                    "the first: a dimension, or std::nullopt to give it whole to each replica.");
  return position == 0 ? batch_dim_ : options_.input_dims()[position - 1];
}

bool Shards::is_cut_by_entry(std::size_t size, bool holds_tensors, std::size_t position) const {
  const std::optional<std::int64_t> dim = stated_dim(position);
  const bool by_entry = dim && (*dim == 0 || !holds_tensors);
  TORCH_CHECK_VALUE(
      !by_entry || (*dim == 0 && std::cmp_equal(size, bounds.back())), "argument ", position,
      " must have a batch of ", bounds.back(), " in dimension ", *dim, ", got a vector of ", size,
      ". To cut the tensors inside it, pass a tuple, or count their dimension from the end.");
  return by_entry;
}

Leaf Shards::cut_leaf(Leaf leaf, std::size_t position, std::size_t shard) const {
  if (!leaf.data.defined()) {
    return leaf;
  }
  const bool is_stated = position <= options_.input_dims().size();
  std::optional<std::int64_t> dim;
  if (leaf.is_state || leaf.batch_sizes.defined()) {
    dim = is_stated && !stated_dim(position) ? dim : 1;
  } else if (layer_dim_ && !is_stated) {
    // Besides its input, a layer takes a decoder's memory, resets, lengths (B) and states (…, B,
    // H).
    const bool is_memory = position == 1 && module_->as<QRNNDecoder>() != nullptr;
    const bool is_like_input = is_memory || leaf.data.scalar_type() == at::kBool;
    dim = is_like_input ? batch_dim_ : (leaf.data.dim() == 1 ? 0 : -2);
  } else if (leaf.data.dim() > 0) {
    dim = stated_dim(position);
  }
  leaf = dim && count() > 1 ? cut(leaf, *dim, shard, c10::str("argument ", position)) : leaf;
  leaf.data = leaf.data.to(devices_[shard]);
  return leaf;
}

void Shards::run(const std::function<void(torch::nn::Module&, std::size_t)>& work) const {
  // The module serves its own device itself.
  const std::size_t home = std::ranges::find(devices_, device_of(*module_)) - devices_.begin();
  if (count() == 1 && home == 0) {
    return work(*module_, 0);
  }
  std::vector<ModulePointer> replicas(count());
  for (std::size_t shard = 0; shard < count(); ++shard) {
    replicas[shard] = shard == home ? module_ : replicate(*module_, devices_[shard]);
  }
  const at::ThreadLocalState state;
  std::vector<std::future<void>> threads;
  for (std::size_t shard = 0; shard < count(); ++shard) {
    const at::Device device = devices_[shard];
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    threads.push_back(std::async(std::launch::async, [&, shard, stream] {
      const at::ThreadLocalStateGuard state_guard(state);
      const c10::StreamGuard stream_guard(stream);
      torchqrnn::detail::thread_runs_a_replica = true;
      work(*replicas[shard], shard);
    }));
  }
  // If one throws, the others are still waited for, when their futures are destroyed.
  for (std::future<void>& thread : threads) {
    thread.get();
  }
}

std::vector<Leaf> Shards::join_leaves(const std::vector<std::vector<Leaf>>& of_shards) const {
  const std::size_t tensors = of_shards[0].size();
  const auto is_defined = [](const Leaf& leaf) { return leaf.data.defined(); };
  for (const std::vector<Leaf>& leaves : of_shards) {
    TORCH_CHECK_VALUE(std::ranges::equal(leaves, of_shards[0], {}, is_defined, is_defined),
                      "The shards' results differ in structure, as a vector with an entry for each "
                      "sequence does. Return a tensor, and name its batch in output_dims.");
  }
  const std::vector<std::int64_t>& stated = options_.output_dims().dims;
  TORCH_CHECK_VALUE(stated.size() <= 1 || stated.size() == tensors,
                    "output_dims must have 1 entry or ", tensors,
                    ", one for each tensor of the result, got ", stated.size());
  const at::Device device = options_.output_device().value_or(devices_[0]);
  std::vector<Leaf> joined;
  for (std::size_t index = 0; index < tensors; ++index) {
    const std::vector<Leaf> pieces = c10::fmap(of_shards, [&](const std::vector<Leaf>& leaves) {
      Leaf piece = leaves[index];
      piece.data = is_defined(piece) ? piece.data.to(device) : piece.data;
      return piece;
    });
    // A bare layer returns its output, and then states.
    std::optional<std::int64_t> dim = layer_dim_ && index > 0 ? 1 : layer_dim_;
    dim = stated.empty() ? dim : stated[stated.size() == 1 ? 0 : index];
    joined.push_back(join(pieces, pieces[0].is_state ? 1 : dim, c10::str("result ", index)));
  }
  return joined;
}

}  // namespace torchqrnn::parallel::detail
