#include "ops/levels/call.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/native_dropout_backward.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"

namespace torchqrnn::ops::levels {

bool Call::is_empty() const {
  const auto has_nothing = [](const at::Tensor& tensor) {
    return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0));
  };
  return has_nothing(input) || std::ranges::any_of(weights, has_nothing);
}

at::Tensor Call::history(std::size_t row) const {
  const std::size_t depth = row / directions();
  if (histories.empty() || windows[depth] == 1) {
    return {};
  }
  return histories[row - directions() * std::ranges::count(windows.slice(0, depth), 1)];
}

std::vector<at::Tensor> Call::sources() const {
  std::vector<at::Tensor> all{input};
  for (const at::TensorList list : {cells, histories, weights, biases}) {
    all.insert(all.end(), list.begin(), list.end());
  }
  return all;
}

Call Call::with_sources(at::TensorList sources) const {
  Call call = *this;
  call.input = sources[0];
  const at::Tensor* next = sources.begin() + 1;
  for (at::TensorList* list : {&call.cells, &call.histories, &call.weights, &call.biases}) {
    *list = {next, list->size()};
    next = list->end();
  }
  return call;
}

bool needs_composed_form(const at::Tensor& tensor) {
  return tensor.defined() &&
         (is_transformed({tensor}) || tensor.key_set().has(c10::DispatchKey::Batched) ||
          (tensor.key_set().has(c10::DispatchKey::Python) && !is_being_traced()));
}

std::vector<at::Tensor> forward(Call call) {
  // The dispatcher takes no keys from an optional list, so it would miss such a tensor there.
  for (const at::TensorList list : {call.cells, call.histories, call.weights, call.biases,
                                    call.zoneout_masks, call.dropout_masks}) {
    if (std::ranges::any_of(list, needs_composed_form)) {
      return composed(call);
    }
  }
  static const auto op = find_operator<Flat<>::ForwardSignature>("torchqrnn::_levels");
  return Flat<>::call(op, call);
}

at::Tensor joined(at::TensorList parts, int dim) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

at::Tensor dropped(const at::Tensor& tensor, const at::Tensor& mask, double dropout) {
  return mask.defined() ? at::native_dropout_backward(tensor, mask, dropout_scale(dropout))
                        : tensor;
}

}  // namespace torchqrnn::ops::levels
