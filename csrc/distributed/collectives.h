// What the wrappers say to the other ranks. Ranks count within the group.
#pragma once

#include <torchqrnn/parallel/distributed.h>

namespace torchqrnn::parallel::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// How an autograd graph holds its group. If it kept the group alive, Gloo's threads would outlast
/// `destroy_process_group`, and could abort the program as it exits.
struct WeakGroup : torch::CustomClassHolder {
  explicit WeakGroup(const ProcessGroup& group) : group_(group) {}

  ProcessGroup get() const {
    ProcessGroup group = group_.lock();
    TORCH_CHECK(group, "SequenceParallel's process group was destroyed before backward");
    return group;
  }

 private:
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
};

/// Returns each rank's tensor, stacked.
at::Tensor gather(const ProcessGroup& group, const at::Tensor& own);

std::vector<std::string> gather_text(const ProcessGroup& group, std::string text,
                                     at::Device device);

/// Starts to sum the tensor over the ranks, in place.
c10::intrusive_ptr<c10d::Work> start_sum(const ProcessGroup& group, const at::Tensor& tensor);

std::int64_t largest(const ProcessGroup& group, std::int64_t own, at::Device device);

void broadcast(const ProcessGroup& group, at::TensorList tensors, int source);

/// Raises, on every rank, at the first line in which the ranks' texts differ.
void require_same(const std::vector<std::string>& texts, std::string_view wrapper,
                  std::string_view what);

/// Checks that the ranks' models agree, and gives all of them the first rank's values.
void start_alike(const ProcessGroup& group, const NamedTensors& tensors, std::string_view wrapper);

// Autograd passes through the next two. Every rank must run their backward.

/// Returns the sums, and then `attached` as it is: a gradient of any result reaches all the inputs.
std::vector<at::Tensor> sum_over_ranks(const ProcessGroup& group, std::vector<at::Tensor> tensors,
                                       const at::Tensor& attached = {});

/// Returns the same values, whose gradients will be summed over the ranks.
std::vector<at::Tensor> with_summed_grads(const ProcessGroup& group, at::TensorList tensors);

}  // namespace torchqrnn::parallel::detail
