#include <torch/utils.h>
#include <torchqrnn/parallel/distributed.h>

#include <sstream>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace torchqrnn::parallel::detail {
namespace {

constexpr std::size_t kBroadcastBytes = std::size_t{250} << 20;

/// One line per tensor, with all that must agree between ranks.
std::string describe_tensors(const torch::nn::Module& module) {
  std::ostringstream lines;
  for (const auto& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& entry : group) {
      lines << entry.key() << " " << entry->sizes() << " " << entry->dtype()
            << (entry->requires_grad() ? "" : " frozen") << "\n";
    }
  }
  return lines.str();
}

std::vector<std::string> gather_text(c10d::ProcessGroup& group, std::string text,
                                     at::Device device) {
  std::vector<at::Tensor> longest{
      at::full({1}, std::ssize(text), at::device(device).dtype(at::kLong))};
  c10d::AllreduceOptions maximum;
  maximum.reduceOp = c10d::ReduceOp::MAX;
  group.allreduce(longest, maximum)->wait();
  text.resize(longest[0].item<std::int64_t>() + 1, '\0');

  std::vector<at::Tensor> own{
      at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone().to(device)};
  std::vector<std::vector<at::Tensor>> all{own[0].repeat({group.getSize(), 1}).unbind()};
  group.allgather(all, own)->wait();
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : all[0]) {
    texts.emplace_back(static_cast<const char*>(bytes.cpu().const_data_ptr()));
  }
  return texts;
}

/// Every rank raises. c10d's own check leaves rank 0 to find out by timing out.
void check_ranks_agree(const torch::nn::Module& module, c10d::ProcessGroup& group,
                       at::Device device) {
  const std::vector<std::string> texts = gather_text(group, describe_tensors(module), device);
  for (std::size_t rank = 1; rank < texts.size(); ++rank) {
    std::istringstream first(texts[0]);
    std::istringstream other(texts[rank]);
    while (first || other) {
      std::string expected;
      std::string found;
      std::getline(first, expected);
      std::getline(other, found);
      TORCH_CHECK(expected == found,
                  "DistributedDataParallel needs the same model on every rank, but rank 0 has '",
                  expected, "' where rank ", rank, " has '", found, "'");
    }
  }
}

void broadcast_from_rank_0(const ProcessGroup& group, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> data;
  data.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    // Leaves version counters alone: an earlier forward may have saved a buffer.
    data.push_back(tensor.variable_data());
  }
  if (!data.empty()) {
    c10d::broadcast_coalesced(group, data, kBroadcastBytes);
  }
}

}  // namespace

GradientSync::GradientSync(std::shared_ptr<torch::nn::Module> module, ProcessGroup group,
                           const DistributedOptions& options)
    : module_(std::move(module)), group_(std::move(group)), options_(options) {
  TORCH_CHECK_VALUE(module_ && group_,
                    "DistributedDataParallel needs a module and a process group");
  TORCH_CHECK_VALUE(options.bucket_bytes() >= 1, "bucket_bytes must be at least 1, got ",
                    options.bucket_bytes());
  std::vector<at::Tensor> trained;
  std::unordered_map<std::size_t, std::string> names;
  for (const auto& parameter : module_->named_parameters()) {
    const auto is_tied = [&](const at::Tensor& earlier) { return earlier.is_same(*parameter); };
    if (parameter->requires_grad() && std::ranges::none_of(trained, is_tied)) {
      names[trained.size()] = parameter.key();
      trained.push_back(*parameter);
    }
  }
  TORCH_CHECK_VALUE(!trained.empty(),
                    "DistributedDataParallel needs a parameter that requires a gradient");
  check_ranks_agree(*module_, *group_, trained[0].device());
  broadcast_from_rank_0(group_, module_->parameters());
  broadcast_from_rank_0(group_, module_->buffers());

  // Gradients arrive roughly last layer first. The reducer learns the true order in the first step.
  const std::int64_t first_bytes =
      std::min<std::int64_t>(c10d::kDefaultFirstBucketBytes, options.bucket_bytes());
  auto [buckets, limits] = c10d::compute_bucket_assignment_by_size(
      trained,
      {static_cast<std::size_t>(first_bytes), static_cast<std::size_t>(options.bucket_bytes())});
  std::ranges::reverse(buckets);
  // Gradients cannot be views of the buckets: LibTorch's zero_grad() fails on views.
  reducer_ = std::make_shared<c10d::Reducer>(
      trained, buckets, group_, std::vector<bool>(trained.size(), false), options.bucket_bytes(),
      /*find_unused_parameters=*/false, /*gradient_as_bucket_view=*/false, names, first_bytes,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false,
      std::vector<std::int64_t>());
}

void GradientSync::before_forward() {
  if (!enabled || !at::GradMode::is_enabled()) {
    return;
  }
  reducer_->prepare_for_forward();
  reducer_->rebuild_buckets();
  if (options_.broadcast_buffers()) {
    broadcast_from_rank_0(group_, module_->buffers());
  }
}

void GradientSync::after_forward() {
  if (enabled && at::GradMode::is_enabled()) {
    reducer_->prepare_for_backward({});
  }
}

}  // namespace torchqrnn::parallel::detail
