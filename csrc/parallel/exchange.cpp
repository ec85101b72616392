#include "parallel/exchange.h"

#include <torch/csrc/autograd/custom_function.h>

namespace torchqrnn::parallel::detail {
namespace {

/// Sums the first `count`, and passes the others on.
std::vector<at::Tensor> sum_first(const ProcessGroup& group, at::TensorList tensors,
                                  std::int64_t count) {
  std::vector<at::Tensor> results;
  std::vector<c10::intrusive_ptr<c10d::Work>> sums;
  for (const at::Tensor& tensor : tensors) {
    if (std::ssize(results) < count) {
      results.push_back(tensor.clone(at::MemoryFormat::Contiguous));
      sums.push_back(start_sum(group, results.back()));
    } else {
      results.push_back(tensor.detach());
    }
  }
  for (const auto& sum : sums) {
    sum->wait();
  }
  return results;
}

struct Exchange : torch::autograd::Function<Exchange> {
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* context,
                                         at::TensorList tensors, const ProcessGroup& group,
                                         std::int64_t summed_values, std::int64_t summed_grads) {
    context->saved_data["group"] = at::IValue::make_capsule(c10::make_intrusive<WeakGroup>(group));
    context->saved_data["summed_grads"] = summed_grads;
    return sum_first(group, tensors, summed_values);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "SequenceParallel has no second derivatives");
    const ProcessGroup group =
        c10::static_intrusive_pointer_cast<WeakGroup>(context->saved_data["group"].toCapsule())
            ->get();
    std::vector<at::Tensor> results =
        sum_first(group, grads, context->saved_data["summed_grads"].toInt());
    results.resize(grads.size() + 3);
    return results;
  }
};

}  // namespace

std::vector<at::Tensor> sum_over_ranks(const ProcessGroup& group, std::vector<at::Tensor> tensors,
                                       const at::Tensor& attached) {
  const std::int64_t count = std::ssize(tensors);
  if (attached.defined()) {
    tensors.push_back(attached);
  }
  return Exchange::apply(at::TensorList(tensors), group, count, count);
}

std::vector<at::Tensor> with_summed_grads(const ProcessGroup& group, at::TensorList tensors) {
  return tensors.empty() ? tensors.vec() : Exchange::apply(tensors, group, 0, std::ssize(tensors));
}

}  // namespace torchqrnn::parallel::detail
