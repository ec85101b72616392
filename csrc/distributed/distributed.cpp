// It makes the collectives of torch's Python DistributedDataParallel and Join, in their order.
#include <torch/csrc/autograd/custom_function.h>

#include <torch/csrc/distributed/c10d/logger.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "distributed/trained_parameters.h"

namespace torchqrnn::parallel::detail {
namespace {

/// With it, backward also visits the results that the loss leaves out, and their parameters report
/// that they have no gradient.
struct Sink : torch::autograd::Function<Sink> {
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* context,
                                         at::TensorList results) {
    context->set_materialize_grads(false);
    return c10::fmap(results, [](const at::Tensor& result) { return result.detach(); });
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          std::vector<at::Tensor> grads) {
    return grads;
  }
};

std::vector<at::Tensor> through_sink(std::vector<at::Tensor> results) {
  std::vector<at::Tensor> recorded;
  std::ranges::copy_if(results, std::back_inserter(recorded), &at::Tensor::requires_grad);
  if (!recorded.empty()) {
    recorded = Sink::apply(at::TensorList(recorded));
  }
  auto next = recorded.begin();
  for (at::Tensor& result : results) {
    result = result.requires_grad() ? *next++ : result;
  }
  return results;
}

std::vector<at::Tensor> defined(std::vector<at::Tensor> tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return tensors;
}

at::Tensor zeros_like_bucket(const std::vector<std::size_t>& bucket,
                             const TrainedParameters& trained) {
  const at::Tensor& first = trained.tensors[bucket.at(0)];
  if (trained.are_sparse[bucket[0]]) {
    return at::_sparse_coo_tensor_with_dims(1, first.dim() - 1, first.sizes(),
                                            first.options().layout(at::kSparse));
  }
  std::int64_t size = 0;
  for (const std::size_t index : bucket) {
    size += trained.tensors[index].numel();
  }
  return at::zeros({size}, first.options());
}

}  // namespace

GradientSync::GradientSync(std::shared_ptr<torch::nn::Module> module, ProcessGroup group,
                           const DistributedOptions& options)
    : module_(std::move(module)), group_(std::move(group)), options_(options) {
  TORCH_CHECK_VALUE(module_ && group_,
                    "DistributedDataParallel needs a module and a process group");
  TORCH_CHECK_VALUE(options.bucket_bytes() >= 1, "bucket_bytes must be at least 1, got ",
                    options.bucket_bytes());
  trained_ = std::make_shared<TrainedParameters>(*module_);
  for (std::size_t index = 0; index < trained_->tensors.size(); ++index) {
    TORCH_CHECK_VALUE(
        !trained_->are_sparse[index] || group_->getBackendType() != c10d::ProcessGroup::NCCL,
        "NCCL cannot average the sparse gradient of '", trained_->names[index],
        "'. Use the backend 'gloo', or a dense embedding.");
  }
  NamedTensors all = module_->named_parameters().pairs();
  std::ranges::copy(module_->named_buffers().pairs(), std::back_inserter(all));
  start_alike(group_, all, "DistributedDataParallel");

  // Gradients arrive roughly last layer first. The reducer learns the true order in the first step.
  const std::int64_t first_bytes =
      std::min<std::int64_t>(c10d::kDefaultFirstBucketBytes, options.bucket_bytes());
  auto [buckets, limits] = c10d::compute_bucket_assignment_by_size(
      trained_->tensors,
      {static_cast<std::size_t>(first_bytes), static_cast<std::size_t>(options.bucket_bytes())},
      trained_->are_sparse);
  std::ranges::reverse(buckets);
  // Gradients cannot be views of the buckets: LibTorch's zero_grad() fails on views.
  reducer_ = std::make_shared<c10d::Reducer>(
      trained_->tensors, buckets, group_, trained_->are_sparse, options.bucket_bytes(),
      options.find_unused_parameters(), /*gradient_as_bucket_view=*/false, trained_->names,
      first_bytes, /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false,
      std::vector<std::int64_t>());
}

at::Tensor GradientSync::flag(bool value) const {
  return at::full({1}, value ? 1 : 0, at::device(trained_->tensors[0].device()).dtype(at::kFloat));
}

void GradientSync::before_forward() {
  const bool records = at::GradMode::is_enabled();
  if (records) {
    trained_->reattach(*module_);
  }
  if (last_was_synchronised_ && !options_.find_unused_parameters()) {
    trained_->check_all_were_used();
  }
  if (records && enabled) {
    reducer_->prepare_for_forward();
  }
  if (join_) {
    reducer_->set_forward_pass_work_handle(start_sum(group_, flag(true)),
                                           join_->divide_by_initial_world_size());
    TORCH_CHECK(!join_->throw_on_early_termination() ||
                    largest(group_, 0, trained_->tensors[0].device()) == 0,
                "Another rank has run out of batches");
  }
  if (records) {
    reducer_->rebuild_buckets();
  }
  sync_buffers(true);
  if (join_) {
    start_sum(group_, flag(records && enabled));
  }
}

std::vector<at::Tensor> GradientSync::after_forward(std::vector<at::Tensor> results) {
  last_was_synchronised_ = enabled && at::GradMode::is_enabled();
  if (last_was_synchronised_) {
    TORCH_CHECK(!options_.find_unused_parameters() || !results.empty(),
                "find_unused_parameters needs the module to return its tensors bare, or in tuples, "
                "vectors and optionals, but found none");
    trained_->forget_use();
    reducer_->prepare_for_backward(options_.find_unused_parameters() ? results
                                                                     : std::vector<at::Tensor>());
  }
  return options_.find_unused_parameters() ? through_sink(std::move(results)) : results;
}

void GradientSync::sync_buffers(bool has_batches) {
  if (!last_was_synchronised_ || !options_.broadcast_buffers()) {
    return;
  }
  if (const std::vector<at::Tensor> buffers = defined(module_->buffers()); !buffers.empty()) {
    const std::int64_t source =
        join_ ? largest(group_, has_batches ? group_->getRank() : -1, trained_->tensors[0].device())
              : 0;
    broadcast(group_, buffers, static_cast<int>(source));
  }
}

void GradientSync::join(const std::function<void()>& train, const JoinOptions& options) {
  TORCH_CHECK(!join_, "join cannot be nested");
  join_ = options;
  const auto leave = c10::make_scope_exit([&] {
    join_.reset();
    // The Reducer would go on dividing by the last count of ranks.
    reducer_->set_forward_pass_work_handle({}, true);
  });
  train();
  const at::Device device = trained_->tensors[0].device();
  bool is_last = true;
  for (;; is_last = false) {
    const at::Tensor training = flag(false);
    start_sum(group_, training)->wait();
    if (training.item<float>() == 0) {
      break;
    }
    if (options.throw_on_early_termination()) {
      largest(group_, 1, device);
      TORCH_CHECK(false, "Rank ", group_->getRank(), " has run out of batches");
    }
    shadow_a_step();
  }
  const auto source = static_cast<int>(largest(group_, is_last ? group_->getRank() : -1, device));
  broadcast(group_, defined(module_->parameters()), source);
  if (options_.broadcast_buffers()) {
    broadcast(group_, defined(module_->buffers()), source);
  }
}

void GradientSync::shadow_a_step() {
  reducer_->rebuild_buckets();
  sync_buffers(false);
  const at::Tensor synchronising = flag(false);
  start_sum(group_, synchronising)->wait();
  last_was_synchronised_ = synchronising.item<float>() != 0;
  if (!last_was_synchronised_) {
    return;
  }
  trained_->forget_use();
  std::vector<c10::intrusive_ptr<c10d::Work>> sums;
  // The Reducer's own list fails for a sparse bucket that has had no gradient yet.
  for (const auto& bucket : c10d::Logger(reducer_).get_per_bucket_variable_indices()) {
    sums.push_back(start_sum(group_, zeros_like_bucket(bucket, *trained_)));
  }
  if (options_.find_unused_parameters()) {
    sums.push_back(start_sum(group_, at::zeros_like(reducer_->get_local_used_map_on_device())));
  }
  for (const auto& sum : sums) {
    sum->wait();
  }
  reducer_->push_rebuilt_params_for_all_indices();
}

}  // namespace torchqrnn::parallel::detail
