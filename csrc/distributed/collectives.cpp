#include "distributed/collectives.h"

#include <torch/csrc/autograd/custom_function.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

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

at::Tensor gather(const ProcessGroup& group, const at::Tensor& own) {
  at::DimVector shape(own.sizes());
  shape.insert(shape.begin(), group->getSize());
  at::Tensor all = own.new_empty(shape);
  std::vector<at::Tensor> sent{own.contiguous()};
  std::vector<std::vector<at::Tensor>> received{all.unbind()};
  group->allgather(received, sent)->wait();
  return all;
}

std::vector<std::string> gather_text(const ProcessGroup& group, std::string text,
                                     at::Device device) {
  text.resize(largest(group, std::ssize(text), device) + 1, '\0');
  const at::Tensor own = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
  return c10::fmap(gather(group, own.to(device)).cpu().unbind(), [](const at::Tensor& bytes) {
    return std::string(static_cast<const char*>(bytes.const_data_ptr()));
  });
}

c10::intrusive_ptr<c10d::Work> start_sum(const ProcessGroup& group, const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors{tensor};
  return group->allreduce(tensors);
}

std::int64_t largest(const ProcessGroup& group, std::int64_t own, at::Device device) {
  std::vector<at::Tensor> value{at::full({1}, own, at::device(device).dtype(at::kLong))};
  c10d::AllreduceOptions maximum;
  maximum.reduceOp = c10d::ReduceOp::MAX;
  group->allreduce(value, maximum)->wait();
  return value[0].item<std::int64_t>();
}

void broadcast(const ProcessGroup& group, at::TensorList tensors, int source) {
  constexpr std::size_t kBytesAtOnce = std::size_t{250} << 20;
  // Leaves version counters alone: an earlier forward may have saved a buffer.
  const std::vector<at::Tensor> data =
      c10::fmap(tensors, [](const at::Tensor& tensor) { return tensor.variable_data(); });
  if (!data.empty()) {
    c10d::broadcast_coalesced(group, data, kBytesAtOnce, source);
  }
}

void require_same(const std::vector<std::string>& texts, std::string_view wrapper,
                  std::string_view what) {
  for (std::size_t rank = 1; rank < texts.size(); ++rank) {
    std::istringstream first(texts[0]);
    std::istringstream other(texts[rank]);
    while (first || other) {
      std::string expected;
      std::string found;
      std::getline(first, expected);
      std::getline(other, found);
      TORCH_CHECK(expected == found, wrapper, " needs the same ", what,
                  " on every rank, but rank 0 has '", expected, "' where rank ", rank, " has '",
                  found, "'");
    }
  }
}

// c10d's own check leaves rank 0 to find out by timing out.
void start_alike(const ProcessGroup& group, const NamedTensors& tensors, std::string_view wrapper) {
  TORCH_CHECK_VALUE(!tensors.empty(), wrapper, " needs a module with parameters, got none");
  std::ostringstream lines;
  std::vector<at::Tensor> values;
  for (const auto& [name, tensor] : tensors) {
    // LibTorch lists a missing bias.
    if (tensor.defined()) {
      lines << name << " " << tensor.sizes() << " " << tensor.dtype()
            << (tensor.requires_grad() ? "" : " frozen") << "\n";
      values.push_back(tensor);
    }
  }
  require_same(gather_text(group, lines.str(), values.at(0).device()), wrapper, "model");
  broadcast(group, values, 0);
}

}  // namespace torchqrnn::parallel::detail
