#include <torch/cuda.h>
#include <torch/nn/modules/rnn.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/quasi.h>
#include <torchqrnn/parallel/shards.h>

#include <map>
#include <mutex>
#include <numeric>

#include "ops/sequence/packing.h"
#include "parallel/replicas.h"
#include "parallel/rule.h"

namespace torchqrnn::parallel::detail {
namespace {

using torch::nn::GRU;
using torch::nn::LSTM;
using torch::nn::RNN;

/// An argument could be split in two ways.
struct Ambiguous : std::runtime_error {
  explicit Ambiguous(std::size_t position) : runtime_error(c10::str("argument ", position)) {}
};

/// The results' dimensions for each module that has shown that it needs even shards. Returns a
/// module's, and puts `replacement` in their place if there is one.
Sizes remembered_dims(const ModulePointer& module, std::optional<Sizes> replacement = {}) {
  static std::mutex mutex;
  static std::map<std::weak_ptr<torch::nn::Module>, Sizes, std::owner_less<>> all;
  const std::scoped_lock lock(mutex);
  std::erase_if(all, [](const auto& entry) { return entry.first.expired(); });
  return replacement ? std::exchange(all[module], *replacement) : all[module];
}

/// Stands for a scalar or an undefined tensor among a result's dimensions.
constexpr std::int64_t kNoDim = std::numeric_limits<std::int32_t>::min();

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
      options_(options),
      devices_(choose_devices(*module_, options.devices())),
      output_device_(options.output_device().value_or(devices_[0])),
      batch_first_(options.batch_first().value_or(first_batch_first(*module_))),
      is_bare_(Recurrent::hold(*module_) && Recurrent::batch_first(*module_) == batch_first_) {}

Shards::Shards(ModulePointer module, const DataParallelOptions& options, const at::Tensor& input)
    : Shards(std::move(module), options) {
  const bool takes_unbatched =
      Kinds<DropInLSTM, QuasiLSTM, QuasiGRU, LSTM, GRU, RNN>::batch_first(*module_).has_value();
  is_batched_ = input.dim() >= (takes_unbatched ? 3 : 2);
  batch_ = is_batched_ ? input.size(batch_first_ ? 0 : 1) : 1;
}

Shards::Shards(ModulePointer module, const DataParallelOptions& options,
               const PackedSequence& input)
    : Shards(std::move(module), options) {
  packed_input_ = input;
  batch_ = input.batch_sizes()[0].item<std::int64_t>();
}

void Shards::divide(Sizes sizes, Sizes dims, bool checks_time) {
  attempt_ = {.sizes = std::move(sizes), .known_dims = std::move(dims), .checks_time = checks_time};
  work_();
  const Sizes& stated = options_.output_dims().dims;
  TORCH_CHECK_VALUE(stated.size() <= 1 || stated.size() == attempt_.found_dims.size(),
                    "output_dims must have 1 entry or ", attempt_.found_dims.size(),
                    ", one for each tensor of the result, got ", stated.size());
}

bool Shards::divide_unless(Phase failing, Sizes sizes, Sizes dims, bool checks_time) {
  try {
    divide(std::move(sizes), std::move(dims), checks_time);
    return true;
  } catch (const std::exception&) {
    // squeeze() takes the batch from a shard of one.
    const bool has_squeezed = attempt_.phase == Phase::Joining && attempt_.sizes.back() == 1 &&
                              options_.output_dims().dims.empty();
    if (attempt_.phase != failing && !has_squeezed) {
      throw;
    }
    return false;
  }
}

void Shards::settle(std::function<void()> work) {
  work_ = std::move(work);
  try {
    choose_division();
  } catch (const Ambiguous& argument) {
    TORCH_WARN_ONCE("data_parallel ran a call on one device, as it cannot tell where ",
                    argument.what(), " has its batch of ", batch_,
                    ". Another batch size avoids this.");
    divide({batch_}, {}, false);
  }
}

void Shards::choose_division() {
  const Sizes& stated = options_.output_dims().dims;
  const Sizes even = shard_sizes(batch_, std::ssize(devices_), false);
  if (is_bare_ || (options_.batch_first().has_value() && !stated.empty())) {
    return divide(even, stated.empty() ? Sizes{batch_first_ ? 0 : 1, 1, 1, 1} : stated, !is_bare_);
  }
  if (const Sizes dims = remembered_dims(module_); !dims.empty()) {
    if (divide_unless(Phase::Joining, even, dims, false)) {
      return;
    }
    remembered_dims(module_, Sizes());
  }
  const Sizes unequal = shard_sizes(batch_, std::ssize(devices_), true);
  if (unequal == even) {
    return divide(even, stated, true);
  }
  if (divide_unless(Phase::Running, unequal, stated, true)) {
    // The mean of the shards' means is the batch's only if they are even.
    if (attempt_.has_scalars && size() > 1) {
      remembered_dims(module_, attempt_.found_dims);
      divide(even, attempt_.found_dims, false);
    }
  } else if (divide_unless(Phase::Running, {batch_}, stated, false)) {
    TORCH_WARN_ONCE(
        "data_parallel ran a call on one device, as it failed in unequal shards. Give "
        "batch_first and output_dims for even ones.");
  } else {
    // A model that fails on one device too may be written for its share. Any other raises here.
    divide(even, stated, true);
    remembered_dims(module_, attempt_.found_dims);
  }
}

std::int64_t Shards::begin(std::size_t shard) const {
  return std::reduce(attempt_.sizes.begin(),
                     attempt_.sizes.begin() + static_cast<std::ptrdiff_t>(shard));
}

void Shards::run(const std::function<void(torch::nn::Module&, std::size_t)>& work,
                 bool has_explicit_state) {
  if (!has_explicit_state && (devices_.size() > 1 || devices_[0] != device_of(*module_))) {
    refuse_saved_history(*module_);
  }
  std::vector<std::vector<ops::LoggedScan>> logs(size());
  attempt_.phase = Phase::Running;
  run_replicas(module_, c10::ArrayRef(devices_).slice(0, size()),
               [&](torch::nn::Module& replica, std::size_t shard) {
                 ops::ScanLog log;
                 work(replica, shard);
                 logs[shard] = std::move(log.scans);
               });
  attempt_.phase = Phase::Checking;
  if (attempt_.checks_time) {
    check_time_is_whole(logs, attempt_.sizes, batch_first_);
  }
  attempt_.phase = Phase::Joining;
}

std::optional<std::int64_t> Shards::known_dim(const at::Tensor& tensor,
                                              std::size_t position) const {
  if (position > 0 && !is_bare_) {
    return std::nullopt;
  }
  const bool is_sequence = position == 0 ||
                           (position == 1 && module_->as<QRNNDecoder>() != nullptr) ||
                           (tensor.defined() && tensor.scalar_type() == at::kBool);
  return (is_sequence ? !batch_first_ : tensor.dim() > 2) ? 1 : 0;
}

bool Shards::is_per_sequence(std::int64_t entries, at::TensorList tensors,
                             std::size_t position) const {
  if (size() == 1 || entries != batch_) {
    return false;
  }
  const auto has_batch = [&](const at::Tensor& tensor) {
    return (tensor.dim() > 0 && tensor.size(0) == batch_) ||
           (tensor.dim() > 1 && tensor.size(1) == batch_);
  };
  if (!tensors.empty() && std::ranges::all_of(tensors, has_batch)) {
    throw Ambiguous(position);
  }
  return true;
}

at::Tensor Shards::tensor_piece(const at::Tensor& tensor, std::size_t shard, std::size_t position,
                                std::optional<std::int64_t> known) const {
  if (!tensor.defined() || tensor.dim() == 0 || size() == 1) {
    return tensor.defined() ? tensor.to(devices_[shard]) : tensor;
  }
  const std::optional<std::int64_t> dim =
      argument_dim(c10::str("argument ", position), tensor.sizes().vec(), batch_, known);
  if (!dim) {
    throw Ambiguous(position);
  }
  return tensor.narrow(*dim, begin(shard), attempt_.sizes[shard]).to(devices_[shard]);
}

PackedSequence Shards::packed_piece(const PackedSequence& packed, std::size_t shard) const {
  if (size() == 1) {
    return with_data(packed, packed.data().to(devices_[0]));
  }
  argument_dim("each PackedSequence", {packed.batch_sizes()[0].item<std::int64_t>()}, batch_, 0);
  const auto [rows, batch_sizes, order] = ops::packed_range(
      packed.batch_sizes(), packed.sorted_indices(), begin(shard), begin(shard + 1));
  const at::Tensor data = packed.data().index_select(0, rows.to(packed.data().device()));
  return PackedSequence(data.to(devices_[shard]), batch_sizes, order.to(devices_[shard]));
}

at::Tensor Shards::join_leaves(const std::vector<at::Tensor>& pieces) {
  const std::size_t index = attempt_.found_dims.size();
  attempt_.found_dims.push_back(kNoDim);
  if (!join(c10::fmap(pieces, [](const at::Tensor& piece) { return piece.defined(); }))) {
    return {};
  }
  const auto moved =
      c10::fmap(pieces, [&](const at::Tensor& piece) { return piece.to(output_device_); });
  if (std::ranges::all_of(moved, [](const at::Tensor& piece) { return piece.dim() == 0; })) {
    attempt_.has_scalars = true;
    return is_batched_ ? at::stack(moved) : moved[0];
  }
  if (size() == 1) {
    return moved[0];
  }
  const Sizes& dims = attempt_.known_dims;
  std::optional<std::int64_t> known;
  if (!dims.empty()) {
    TORCH_CHECK_VALUE(dims.size() == 1 || index < dims.size(),
                      "output_dims must have 1 entry or one for each tensor of the result, got ",
                      dims.size());
    known = dims[dims.size() == 1 ? 0 : index];
  }
  const auto shapes = c10::fmap(moved, [](const at::Tensor& piece) { return piece.sizes().vec(); });
  attempt_.found_dims[index] =
      result_dim(c10::str("result ", index), shapes, attempt_.sizes, known);
  return at::cat(moved, attempt_.found_dims[index]);
}

PackedSequence Shards::join_leaves(const std::vector<PackedSequence>& pieces) {
  attempt_.found_dims.push_back(kNoDim);
  if (size() == 1) {
    return with_data(pieces[0], pieces[0].data().to(output_device_));
  }
  std::vector<at::Tensor> data;
  std::vector<at::Tensor> all_rows;
  const char* const refusal =
      "a module may return a PackedSequence only if it is packed as its input is";
  TORCH_CHECK(packed_input_, refusal);
  for (std::size_t shard = 0; shard < size(); ++shard) {
    const auto [rows, batch_sizes, order] =
        ops::packed_range(packed_input_->batch_sizes(), packed_input_->sorted_indices(),
                          begin(shard), begin(shard + 1));
    const at::Tensor& sorted = pieces[shard].sorted_indices();
    TORCH_CHECK(pieces[shard].batch_sizes().equal(batch_sizes) &&
                    order.equal(sorted.defined() ? sorted.cpu() : at::arange(order.numel())),
                refusal);
    data.push_back(pieces[shard].data().to(output_device_));
    all_rows.push_back(rows);
  }
  return with_data(*packed_input_, ops::join_packed(data, all_rows));
}

}  // namespace torchqrnn::parallel::detail
