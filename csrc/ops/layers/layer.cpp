#include "ops/layers/layer.h"

namespace torchqrnn::ops {

bool is_layer_parameter(std::string_view name) {
  return std::ranges::any_of(
      std::array{"weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"},
      [&](const char* prefix) { return name.starts_with(prefix); });
}

Layer& Layer::with(std::string_view name, const at::Tensor& parameter) {
  if (!parameter.defined()) {
    return *this;
  }
  if (name.starts_with("weight_ih") || name.starts_with("weight_hh")) {
    weights[name.starts_with("weight_ih") ? 0 : 1] = parameter;
  } else if (name.starts_with("weight_hr")) {
    projection = parameter;
  } else {
    const bool is_condition = name == "condition";
    TORCH_CHECK_VALUE(is_condition || is_layer_parameter(name), "a layer has no ", name);
    check_floating("weight", weights[0]);
    const c10::SymInt rows = weights[0].sym_size(0);
    if (is_condition) {
      check_operand("condition", parameter, {parameter.sym_size(0), rows}, weights[0]);
    } else {
      check_shape(name.starts_with("bias_hh") ? "bias_hh" : "bias", parameter, {rows});
      check_matches_weight("bias", parameter, weights[0]);
    }
    if (bias.dim() == 1 && bias.defined() && !addend.defined() && !is_condition) {
      addend = parameter;
    } else {
      bias = bias.defined() ? bias.add(parameter) : parameter;
      bias = addend.defined() ? bias.add(std::exchange(addend, {})) : bias;
    }
  }
  return *this;
}

}  // namespace torchqrnn::ops
