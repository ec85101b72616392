#include <torch/cuda.h>
#include <torchqrnn/nn/qrnn_layer.h>

#include <mutex>

#include "parallel/replicas.h"
#include "parallel/rule.h"
#include "parallel/shards.h"

namespace torchqrnn::parallel::detail {
namespace {

/// A layout that has held under this many settings does not depend on them.
constexpr std::size_t kEnoughSettings = 8;

constexpr const char* kStateBoth = "Give batch_first and output_dims to split it without a probe.";

/// What was learnt of a module for a kind of call, after storing `learnt` if there is one.
std::optional<Layout> remembered(const ModulePointer& module, const std::string& kind,
                                 const std::optional<Layout>& learnt = {}) {
  using Layouts = std::map<std::string, std::optional<Layout>>;
  static std::mutex mutex;
  static std::map<std::weak_ptr<torch::nn::Module>, Layouts, std::owner_less<>> all;
  const std::scoped_lock lock(mutex);
  std::erase_if(all, [](const auto& entry) { return entry.first.expired(); });
  return learnt ? all[module][kind] = learnt : all[module][kind];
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

void refuse_saved_history(const torch::nn::Module& root) {
  for (const ModulePointer& module : root.modules()) {
    const auto* layer = module->as<QRNNLayer>();
    TORCH_CHECK(layer == nullptr || !layer->saves_history(),
                "A data_parallel replica cannot keep prev_x for save_prev_x. Pass a "
                "QRNNState, as stream() does, or use DistributedDataParallel.");
  }
}

class Dispatch {
 public:
  Dispatch(const Call& call, const Splitter& splitter, const DataParallelOptions& options)
      : call_(call),
        splitter_(splitter),
        devices_(choose_devices(*splitter.module, options.devices())),
        output_device_(options.output_device().value_or(devices_[0])),
        stated_(options.output_dims().dims) {}

  Sizes even_sizes() const { return shard_sizes(splitter_.batch, std::ssize(devices_)); }

  std::any as_told(const Sizes& sizes) {
    run_shards(sizes);
    check_time_is_whole(logs_, sizes, splitter_.batch_first);
    Joiner joiner{splitter_, sizes, output_device_, stated_};
    if (splitter_.is_bare && stated_.empty()) {
      joiner.stated = {splitter_.batch_first ? 0 : 1, 1, 1, 1};
    }
    return join(joiner);
  }

  std::any as_probed(const Sizes& sizes) {
    const std::int64_t smallest = std::ranges::min(sizes);
    std::string kind = c10::str(call_.kind, ' ', smallest == 1, splitter_.batch_first);
    for (const ModulePointer& module : splitter_.module->modules()) {
      kind += module->is_training() ? 't' : 'e';
    }
    const std::optional<Layout> known = remembered(splitter_.module, kind);
    Layout layout = known ? *known : probe(call_, splitter_, stated_, smallest);
    if (layout.needs_whole_batch) {
      if (!known) {
        TORCH_WARN(
            "data_parallel runs such calls on one device, as the model failed on a part of the "
            "batch (",
            layout.failure, "). ", kStateBoth);
        remembered(splitter_.module, kind, layout);
      }
      return as_told({splitter_.batch});
    }
    run_shards(sizes);
    if (known) {
      if (std::any result = join_if_it_holds(*known, sizes); result.has_value()) {
        return result;
      }
      layout = probe(call_, splitter_, stated_, smallest);
    }
    if (!layout.failure.empty()) {
      check_time_is_whole(logs_, sizes, splitter_.batch_first);
      TORCH_WARN("data_parallel took dimension ", splitter_.batch_first ? 0 : 1,
                 " for the batch unchecked, as the model failed in its probe (", layout.failure,
                 "). ", kStateBoth);
    }
    Joiner joiner{splitter_, sizes, output_device_, stated_, layout.dims};
    std::any result = join(joiner);
    layout.dims = joiner.found;
    const auto agrees = [&](const auto& entry) {
      return !layout.dims.contains(entry.first) || layout.dims[entry.first] == entry.second;
    };
    if (known && std::ranges::all_of(known->dims, agrees)) {
      layout.dims.insert(known->dims.begin(), known->dims.end());
      layout.settings = known->settings;
    }
    layout.settings.push_back(call_.settings);
    remembered(splitter_.module, kind, layout);
    return result;
  }

 private:
  void run_shards(const Sizes& sizes) {
    // All are cut before any thread starts, so that a refused argument changes nothing.
    std::vector<Call::Task> tasks;
    std::int64_t first = 0;
    for (std::size_t shard = 0; shard < sizes.size(); first += sizes[shard++]) {
      tasks.push_back(call_.cut({consecutive_rows(first, sizes[shard]), devices_[shard]}));
    }
    if (!call_.has_explicit_state && devices_ != std::vector{device_of(*splitter_.module)}) {
      refuse_saved_history(*splitter_.module);
    }
    results_.resize(sizes.size());
    logs_.resize(sizes.size());
    run_replicas(splitter_.module, c10::ArrayRef(devices_).slice(0, sizes.size()),
                 [&](torch::nn::Module& replica, std::size_t shard) {
                   ops::ScanLog log;
                   results_[shard] = tasks[shard](replica);
                   logs_[shard] = std::move(log.scans);
                 });
  }

  std::any join(Joiner& joiner) const {
    std::any result = call_.join(joiner, results_);
    TORCH_CHECK_VALUE(stated_.size() <= 1 || stated_.size() == joiner.leaves,
                      "output_dims must have 1 entry or ", joiner.leaves,
                      ", one for each tensor of the result, got ", stated_.size());
    return result;
  }

  /// A layout that has changed shows in the shapes, unless sizes coincide.
  std::any join_if_it_holds(const Layout& layout, const Sizes& sizes) const {
    Joiner joiner{splitter_, sizes, output_device_, stated_, layout.dims};
    try {
      std::any result = join(joiner);
      const bool holds = std::ranges::includes(layout.dims, joiner.found) &&
                         (!joiner.sizes_coincide || layout.settings.size() >= kEnoughSettings ||
                          std::ranges::count(layout.settings, call_.settings) > 0);
      return holds ? std::move(result) : std::any();
    } catch (const c10::Error&) {
      return {};
    }
  }

  const Call& call_;
  const Splitter& splitter_;
  std::vector<at::Device> devices_;
  at::Device output_device_;
  Sizes stated_;
  std::vector<std::any> results_;
  std::vector<std::vector<ops::LoggedScan>> logs_;
};

}  // namespace

std::any run(const Call& call, const Splitter& splitter, const DataParallelOptions& options) {
  Dispatch dispatch(call, splitter, options);
  const Sizes sizes = dispatch.even_sizes();
  const bool is_told = options.batch_first().has_value() && !options.output_dims().dims.empty();
  try {
    return splitter.is_bare || is_told || sizes.size() == 1 ? dispatch.as_told(sizes)
                                                            : dispatch.as_probed(sizes);
  } catch (const Ambiguous& argument) {
    TORCH_WARN_ONCE("data_parallel ran a call on one device, as it cannot tell where ",
                    argument.what(), " has its batch of ", splitter.batch,
                    ". Another batch size avoids this.");
  }
  return dispatch.as_told({splitter.batch});
}

}  // namespace torchqrnn::parallel::detail
