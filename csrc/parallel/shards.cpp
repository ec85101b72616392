#include <ATen/ThreadLocalState.h>
#include <c10/core/StreamGuard.h>
#include <torch/cuda.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/parallel/shards.h>

#include <algorithm>
#include <future>

#include "nn/arguments.h"
#include "ops/sequence/packing.h"

namespace torchqrnn::parallel::detail {
namespace {

using ModulePointer = std::shared_ptr<torch::nn::Module>;

at::Device device_of(const torch::nn::Module& module) {
  const std::vector<at::Tensor> parameters = module.parameters();
  return parameters.empty() ? at::kCPU : parameters[0].device();
}

std::vector<at::Device> choose_devices(const torch::nn::Module& module,
                                       std::vector<at::Device> devices) {
  if (devices.empty() && device_of(module).is_cuda()) {
    for (std::size_t index = 0; index < static_cast<std::size_t>(torch::cuda::device_count());
         ++index) {
      devices.emplace_back(at::kCUDA, static_cast<at::DeviceIndex>(index));
    }
  }
  return devices.empty() ? std::vector{device_of(module)} : devices;
}

template <typename... Recurrent>
bool first_batch_first(const torch::nn::Module& root) {
  std::optional<bool> found;
  for (const ModulePointer& module : root.modules()) {
    const auto look = [&](const auto* recurrent) {
      if (recurrent != nullptr && !found) {
        found = recurrent->options.batch_first();
      }
    };
    (look(module->as<Recurrent>()), ...);
  }
  return found.value_or(false);
}

/// A clone whose parameters are differentiable copies of the module's.
ModulePointer replicate(const torch::nn::Module& module, at::Device device) {
  const ModulePointer replica = [&] {
    const torchqrnn::detail::SkipInitialization skip;
    return module.clone(device);
  }();
  if (at::GradMode::is_enabled()) {
    const auto originals = module.named_parameters();
    for (const auto& parameter : replica->named_parameters()) {
      // A tied parameter comes up twice.
      if (parameter->is_leaf()) {
        parameter->requires_grad_(false).copy_(originals[parameter.key()]);
      }
    }
  }
  return replica;
}

void refuse_saved_history(const torch::nn::Module& root) {
  for (const ModulePointer& module : root.modules()) {
    const auto* layer = module->as<QRNNLayer>();
    TORCH_CHECK(layer == nullptr || !layer->saves_history(),
                "A data_parallel replica cannot keep prev_x for save_prev_x. Pass a "
                "QRNNState, as stream() does, or use DistributedDataParallel.");
  }
}

}  // namespace

Shards::Shards(ModulePointer module, const DataParallelOptions& options)
    : module_(std::move(module)),
      devices_(choose_devices(*module_, options.devices())),
      output_device_(options.output_device().value_or(devices_[0])),
      sequence_dim_(options.batch_first().value_or(
                        first_batch_first<QRNN, QRNNLayer, DropInLSTM, QRNNDecoder>(*module_))
                        ? 0
                        : 1) {}

Shards::Shards(ModulePointer module, const DataParallelOptions& options, const at::Tensor& input)
    : Shards(std::move(module), options) {
  const int rank = module_->as<DropInLSTM>() != nullptr ? 3 : 2;
  TORCH_CHECK(input.dim() >= rank, "input must be a batch with at least ", rank,
              " dimensions, got shape ", input.sizes());
  divide(input.size(sequence_dim_));
}

Shards::Shards(ModulePointer module, const DataParallelOptions& options,
               const PackedSequence& input)
    : Shards(std::move(module), options) {
  packed_input_ = input;
  divide(input.batch_sizes()[0].item<std::int64_t>());
}

void Shards::divide(std::int64_t batch) {
  const std::int64_t count = std::clamp<std::int64_t>(batch, 1, std::ssize(devices_));
  for (std::int64_t shard = 0; shard <= count; ++shard) {
    bounds_.push_back((batch * shard + count - 1) / count);
  }
}

void Shards::run(const std::function<void(torch::nn::Module&, std::size_t)>& work,
                 bool has_explicit_state) const {
  const auto home = std::ranges::find(devices_, device_of(*module_)) - devices_.begin();
  const bool is_alone = devices_.size() == 1 && home == 0;
  if (is_alone) {
    return work(*module_, 0);
  }
  if (!has_explicit_state) {
    refuse_saved_history(*module_);
  }
  std::vector<ModulePointer> replicas;
  replicas.reserve(size());
  for (std::int64_t shard = 0; shard < static_cast<std::int64_t>(size()); ++shard) {
    replicas.push_back(shard == home ? module_ : replicate(*module_, devices_[shard]));
  }
  const at::ThreadLocalState state;
  std::vector<std::future<void>> threads;
  for (std::size_t shard = 0; shard < size(); ++shard) {
    const at::Device device = devices_[shard];
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    threads.push_back(std::async(std::launch::async, [&, shard, stream] {
      const at::ThreadLocalStateGuard state_guard(state);
      const c10::StreamGuard stream_guard(stream);
      work(*replicas[shard], shard);
    }));
  }
  // If one throws, the others are still waited for, when their futures are destroyed.
  for (std::future<void>& thread : threads) {
    thread.get();
  }
}

std::vector<std::int64_t> Shards::candidate_dims(const at::Tensor& tensor, bool is_sequence) const {
  if (tensor.dim() == 1) {
    return {0};
  }
  // Resets lie as the input does. A guess could let transposed ones through.
  const bool is_ours = module_->as<QRNN>() != nullptr || module_->as<QRNNLayer>() != nullptr ||
                       module_->as<DropInLSTM>() != nullptr;
  if (is_ours && tensor.scalar_type() == at::kBool) {
    return {sequence_dim_};
  }
  // A layer's cell may be (B, H); any other matrix is taken for a sequence, such as of tokens.
  const std::int64_t matrix_dim = module_->as<QRNNLayer>() != nullptr ? 0 : sequence_dim_;
  const std::int64_t state_dim = tensor.dim() == 2 ? matrix_dim : 1;
  const std::int64_t first = is_sequence ? sequence_dim_ : state_dim;
  return {first, 1 - first};
}

at::Tensor Shards::piece(const at::Tensor& tensor, std::size_t shard, bool is_sequence) const {
  if (!tensor.defined() || tensor.dim() == 0) {
    return tensor.defined() ? tensor.to(devices_[shard]) : tensor;
  }
  for (const std::int64_t dim : candidate_dims(tensor, is_sequence)) {
    if (tensor.size(dim) == bounds_.back()) {
      return tensor.slice(dim, bounds_[shard], bounds_[shard + 1]).to(devices_[shard]);
    }
  }
  TORCH_CHECK(false, "each state, the lengths and the resets must have a batch of ", bounds_.back(),
              " like the input, got shape ", tensor.sizes());
}

PackedSequence Shards::piece(const PackedSequence& packed, std::size_t shard,
                             bool /*is_sequence*/) const {
  const auto [rows, batch_sizes, order] = ops::packed_range(
      packed.batch_sizes(), packed.sorted_indices(), bounds_[shard], bounds_[shard + 1]);
  const at::Tensor data = packed.data().index_select(0, rows.to(packed.data().device()));
  return PackedSequence(data.to(devices_[shard]), batch_sizes, order.to(devices_[shard]));
}

QRNNState Shards::piece(const QRNNState& state, std::size_t shard, bool /*is_sequence*/) const {
  return state.map([&](const at::Tensor& part) { return piece(part, shard, false); });
}

at::Tensor Shards::join(const std::vector<at::Tensor>& pieces, bool is_sequence) const {
  if (!pieces[0].defined()) {
    return {};
  }
  std::vector<at::Tensor> moved;
  moved.reserve(pieces.size());
  for (const at::Tensor& piece : pieces) {
    moved.push_back(piece.to(output_device_));
  }
  if (moved[0].dim() == 0) {
    return at::stack(moved);
  }
  for (const std::int64_t dim : candidate_dims(moved[0], is_sequence)) {
    bool fits = true;
    for (std::size_t shard = 0; shard < size(); ++shard) {
      fits = fits && moved[shard].size(dim) == bounds_[shard + 1] - bounds_[shard];
    }
    if (fits) {
      return size() == 1 ? moved[0] : at::cat(moved, dim);
    }
  }
  TORCH_CHECK(false, "a result must have its batch in dimension 0 or 1, got shape ",
              moved[0].sizes(), " from a batch of ", bounds_[1]);
}

PackedSequence Shards::join(const std::vector<PackedSequence>& pieces, bool /*is_sequence*/) const {
  TORCH_CHECK(packed_input_, "a module may return a PackedSequence only if its input is one");
  std::vector<at::Tensor> data;
  std::vector<at::Tensor> rows;
  for (std::size_t shard = 0; shard < size(); ++shard) {
    data.push_back(pieces[shard].data().to(output_device_));
    rows.push_back(
        std::get<0>(ops::packed_range(packed_input_->batch_sizes(), packed_input_->sorted_indices(),
                                      bounds_[shard], bounds_[shard + 1])));
  }
  return torchqrnn::detail::with_data(
      *packed_input_, at::cat(data).index_select(0, at::cat(rows).argsort().to(output_device_)));
}

QRNNState Shards::join(const std::vector<QRNNState>& pieces, bool /*is_sequence*/) const {
  std::vector<at::Tensor> cells;
  std::vector<at::Tensor> histories;
  for (const QRNNState& state : pieces) {
    cells.push_back(state.cell);
    histories.push_back(state.history);
  }
  return {join(cells, false), join(histories, false)};
}

}  // namespace torchqrnn::parallel::detail
