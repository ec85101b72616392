#include "ops/sequence/layout.h"

#include <limits>

namespace torchqrnn::ops {

void SequenceLayout::check(const at::Tensor& tensor) const {
  if (has_padding()) {
    check_tensor("lengths", *lengths, {rows(tensor)}, at::kLong, tensor);
  }
  if (has_resets()) {
    check_tensor("resets", *resets, {tensor.sym_size(0), tensor.sym_size(1)}, at::kBool, tensor);
  }
  if (is_given(tokens) || is_ragged()) {
    TORCH_CHECK(is_ragged() && !has_padding() && !batch_first && rows(tensor) == 1,
                "a ragged batch must be one row with bounds, time first and without lengths");
    check_tensor("tokens", tokens.value_or(at::Tensor()), {2, steps(tensor)}, at::kInt, tensor);
    check_tensor("bounds", *bounds, {bounds->sym_numel()}, at::kInt, tensor);
    const c10::SymInt count = sequences(tensor);
    TORCH_CHECK(count <= steps(tensor) && (count > 0 || (count == 0 && steps(tensor) == 0)) &&
                    steps(tensor) <= std::numeric_limits<std::int32_t>::max(),
                "bounds must cut ", steps(tensor), " tokens into sequences, got ", count);
  }
}

void SequenceLayout::append_to(std::vector<at::Tensor>& saved) const {
  for (const OptionalTensor* tensor : {&lengths, &resets, &tokens, &bounds}) {
    saved.push_back(tensor->value_or(at::Tensor()));
  }
}

SequenceLayout SequenceLayout::from_end_of(at::TensorList saved, bool batch_first, bool reverse) {
  const at::TensorList own = saved.slice(saved.size() - 4);
  return {if_defined(own[0]), if_defined(own[1]), if_defined(own[2]),
          if_defined(own[3]), batch_first,        reverse};
}

}  // namespace torchqrnn::ops
