#include <ATen/ThreadLocalState.h>
#include <c10/core/StreamGuard.h>
#include <torch/cuda.h>
#include <torch/nn/modules/rnn.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/quasi.h>
#include <torchqrnn/parallel/data_parallel.h>

#include <future>

#include "nn/arguments.h"
#include "ops/sequence/bounds.h"
#include "ops/sequence/packing.h"

namespace torchqrnn::parallel::detail {
namespace {

using ModulePointer = std::shared_ptr<torch::nn::Module>;

/// The batch dimension of the module's input, if it is one of these layers. A subclass does not
/// count, since it may take and return anything.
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

/// A clone whose parameters are differentiable copies of the module's.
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

[[noreturn]] void ask_for_input_dims(std::size_t position) {
  TORCH_CHECK_VALUE(false, "data_parallel was not told where argument ", position,
                    " has its batch. Add input_dims({...}) with an entry for each argument after "
                    "the first: a dimension, or std::nullopt to give it whole to each replica.");
}

}  // namespace

Shards::Shards(ModulePointer module, const DataParallelOptions& options)
    : module_(std::move(module)),
      options_(options),
      devices_(options.devices().empty() ? default_devices(*module_) : options.devices()),
      batch_dim_(batch_dim_if_one_of<QRNN, QRNNLayer, DropInLSTM, QuasiLSTM, QuasiGRU, QRNNDecoder,
                                     torch::nn::LSTM, torch::nn::GRU, torch::nn::RNN>(*module_)) {
  is_bare_ = batch_dim_.has_value();
  if (const std::optional<bool> batch_first = options.batch_first()) {
    const std::int64_t stated = *batch_first ? 0 : 1;
    TORCH_CHECK_VALUE(batch_dim_.value_or(stated) == stated,
                      "batch_first contradicts the layer's own option. Leave it out.");
    batch_dim_ = stated;
  }
}

Shards::Shards(ModulePointer module, const DataParallelOptions& options, const at::Tensor& input)
    : Shards(std::move(module), options) {
  if (devices_.size() == 1 || (is_bare_ && input.dim() != 3)) {
    return;
  }
  TORCH_CHECK_VALUE(batch_dim_.has_value(),
                    "data_parallel was not told where the first argument has its batch. Add "
                    "batch_first(true) for dimension 0, or batch_first(false) for dimension 1.");
  TORCH_CHECK_VALUE(has_dim(input, *batch_dim_), "batch_first puts the batch in dimension ",
                    *batch_dim_, ", but the first argument has shape ", input.sizes());
  bounds_ = ops::even_bounds(input.size(*batch_dim_), std::ssize(devices_));
}

Shards::Shards(ModulePointer module, const DataParallelOptions& options,
               const PackedSequence& input)
    : Shards(std::move(module), options) {
  packed_input_ = input;
  bounds_ = ops::even_bounds(input.batch_sizes()[0].item<std::int64_t>(), std::ssize(devices_));
}

const InputDim* Shards::statement(std::size_t position) const {
  const std::vector<InputDim>& all = options_.input_dims();
  return position > 0 && position <= all.size() ? &all[position - 1] : nullptr;
}

Shards::Request Shards::Request::entry(std::size_t index, std::size_t size) const {
  if (stated == nullptr || stated->parts.empty()) {
    return *this;
  }
  TORCH_CHECK_VALUE(stated->parts.size() == size, "input_dims must have ", size,
                    " parts for argument ", position, ", got ", stated->parts.size());
  return {position, shard, &stated->parts[index]};
}

bool Shards::is_whole(const Request& request) const {
  const InputDim* stated = request.stated;
  return count() == 1 || (stated != nullptr && !stated->dim && stated->parts.empty());
}

bool Shards::has_an_entry_per_sequence(std::size_t size, bool holds_tensors,
                                       const Request& request) const {
  if (is_whole(request)) {
    return false;
  }
  if (request.stated == nullptr) {
    ask_for_input_dims(request.position);
  }
  const std::optional<std::int64_t> dim = request.stated->dim;
  if (!dim || (*dim != 0 && holds_tensors)) {
    return false;
  }
  TORCH_CHECK_VALUE(*dim == 0 && std::cmp_equal(size, bounds_.back()), "argument ",
                    request.position, " must have a batch of ", bounds_.back(), " in dimension ",
                    *dim, ", as input_dims says, got a vector of ", size,
                    ". To cut the tensors inside it, state a list with a dimension for each.");
  return true;
}

at::Tensor Shards::cut_tensor(const at::Tensor& tensor, std::int64_t dim,
                              const Request& request) const {
  const at::Device device = devices_[request.shard];
  if (is_whole(request)) {
    return tensor.to(device);
  }
  TORCH_CHECK_VALUE(has_dim(tensor, dim) && tensor.size(dim) == bounds_.back(), "argument ",
                    request.position, " must have a batch of ", bounds_.back(), " in dimension ",
                    dim, ", got shape ", tensor.sizes(), ". Check batch_first and input_dims.");
  const at::Tensor piece = tensor.slice(dim, bounds_[request.shard], bounds_[request.shard + 1]);
  // A model may view() its input.
  return (tensor.is_contiguous() ? piece.contiguous() : piece).to(device);
}

at::Tensor Shards::cut_leaf(const at::Tensor& tensor, const Request& request) const {
  if (!tensor.defined()) {
    return tensor;
  }
  if (is_whole(request) || tensor.dim() == 0) {
    return tensor.to(devices_[request.shard]);
  }
  if (request.stated != nullptr) {
    const std::optional<std::int64_t> dim = request.stated->dim;
    TORCH_CHECK_VALUE(dim.has_value(),
                      "input_dims must have one dimension for the tensor in argument ",
                      request.position, ", got a list");
    return cut_tensor(tensor, *dim, request);
  }
  if (request.position > 0 && !is_bare_) {
    ask_for_input_dims(request.position);
  }
  // Besides its input, a layer takes a decoder's memory, resets, lengths (B) and states (…, B, H).
  const bool is_like_input = request.position == 0 || tensor.scalar_type() == at::kBool ||
                             (request.position == 1 && module_->as<QRNNDecoder>() != nullptr);
  return cut_tensor(tensor, is_like_input ? batch_dim_.value() : (tensor.dim() == 1 ? 0 : -2),
                    request);
}

QRNNState Shards::cut_leaf(const QRNNState& state, const Request& request) const {
  return state.map([&](const at::Tensor& part) { return cut_tensor(part, 1, request); });
}

PackedSequence Shards::cut_leaf(const PackedSequence& packed, const Request& request) const {
  const at::Device device = devices_[request.shard];
  if (is_whole(request)) {
    return with_data(packed, packed.data().to(device));
  }
  const auto batch = packed.batch_sizes()[0].item<std::int64_t>();
  TORCH_CHECK_VALUE(batch == bounds_.back(), "argument ", request.position,
                    " must have a batch of ", bounds_.back(), ", got a PackedSequence of ", batch);
  const auto [rows, batch_sizes, order] =
      ops::packed_range(packed.batch_sizes(), packed.sorted_indices(), bounds_[request.shard],
                        bounds_[request.shard + 1]);
  const at::Tensor data = packed.data().index_select(0, rows.to(packed.data().device()));
  return PackedSequence(data.to(device), batch_sizes, order.to(device));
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

std::size_t Shards::shared_size(const std::vector<std::size_t>& sizes) {
  TORCH_CHECK_VALUE(std::ranges::count(sizes, sizes[0]) == std::ssize(sizes),
                    "The shards' results differ in structure, as a vector with an entry for each "
                    "sequence does. Return a tensor, and name its batch in output_dims.");
  return sizes[0];
}

at::Tensor Shards::join_tensors(const std::vector<at::Tensor>& pieces,
                                std::optional<std::int64_t> dim) {
  const std::size_t index = joined_tensors_++;
  if (shared_size(c10::fmap(pieces, [](const at::Tensor& piece) -> std::size_t {
        return piece.defined() ? 1 : 0;
      })) == 0) {
    return {};
  }
  const at::Device device = options_.output_device().value_or(devices_[0]);
  const auto moved = c10::fmap(pieces, [&](const at::Tensor& piece) { return piece.to(device); });
  if (std::ranges::all_of(moved, [](const at::Tensor& piece) { return piece.dim() == 0; })) {
    return at::stack(moved);
  }
  if (count() == 1) {
    return moved[0];
  }
  TORCH_CHECK_VALUE(dim.has_value(), "data_parallel was not told where result ", index,
                    " has its batch. Add output_dims(...) with one dimension, or with one for each "
                    "tensor of the result.");
  for (std::size_t shard = 0; shard < count(); ++shard) {
    const std::int64_t batch = bounds_[shard + 1] - bounds_[shard];
    at::DimVector expected(moved[0].sizes());
    if (has_dim(moved[0], *dim)) {
      expected[c10::maybe_wrap_dim(*dim, moved[0].dim())] = batch;
    }
    TORCH_CHECK_VALUE(has_dim(moved[0], *dim) && moved[shard].sizes() == at::IntArrayRef(expected),
                      "output_dims puts the batch of result ", index, " in dimension ", *dim,
                      ", and the other sizes must agree between devices, but a batch of ", batch,
                      " gave shape ", moved[shard].sizes());
  }
  return at::cat(moved, *dim);
}

at::Tensor Shards::join_leaves(const std::vector<at::Tensor>& pieces) {
  const std::vector<std::int64_t>& stated = options_.output_dims().dims;
  if (stated.empty() && is_bare_) {
    return join_tensors(pieces, joined_tensors_ == 0 ? batch_dim_ : 1);
  }
  const std::size_t entry = stated.size() == 1 ? 0 : joined_tensors_;
  return join_tensors(pieces, entry < stated.size() ? std::optional(stated[entry]) : std::nullopt);
}

QRNNState Shards::join_leaves(const std::vector<QRNNState>& pieces) {
  return {join_tensors(c10::fmap(pieces, [](const QRNNState& own) { return own.cell; }), 1),
          join_tensors(c10::fmap(pieces, [](const QRNNState& own) { return own.history; }), 1)};
}

PackedSequence Shards::join_leaves(const std::vector<PackedSequence>& pieces) {
  ++joined_tensors_;
  const at::Device device = options_.output_device().value_or(devices_[0]);
  if (count() == 1) {
    return with_data(pieces[0], pieces[0].data().to(device));
  }
  const char* const refusal =
      "data_parallel joins a PackedSequence only if it is packed as the first argument is. Return "
      "it padded, and name its batch in output_dims.";
  TORCH_CHECK_VALUE(packed_input_.has_value(), refusal);
  std::vector<at::Tensor> data;
  std::vector<at::Tensor> all_rows;
  for (std::size_t shard = 0; shard < count(); ++shard) {
    const auto [rows, batch_sizes, order] =
        ops::packed_range(packed_input_->batch_sizes(), packed_input_->sorted_indices(),
                          bounds_[shard], bounds_[shard + 1]);
    const at::Tensor& sorted = pieces[shard].sorted_indices();
    TORCH_CHECK_VALUE(pieces[shard].batch_sizes().equal(batch_sizes) &&
                          order.equal(sorted.defined() ? sorted.cpu() : at::arange(order.numel())),
                      refusal);
    data.push_back(pieces[shard].data().to(device));
    all_rows.push_back(rows);
  }
  return with_data(*packed_input_, ops::join_packed(data, all_rows));
}

void Shards::check_output_dims_count() const {
  const std::size_t stated = options_.output_dims().dims.size();
  TORCH_CHECK_VALUE(stated <= 1 || stated == joined_tensors_, "output_dims must have 1 entry or ",
                    joined_tensors_, ", one for each tensor of the result, got ", stated);
}

}  // namespace torchqrnn::parallel::detail
