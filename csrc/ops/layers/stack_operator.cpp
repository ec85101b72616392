#include "ops/layers/stack_operator.h"

#include <c10/util/StringUtil.h>

#include "ops/common/dispatch.h"
#include "ops/layers/lstm.h"
#include "ops/layers/pipeline.h"

namespace torchqrnn::ops {
namespace {

StateForm form_named(std::string_view name) {
  constexpr std::array<std::string_view, 5> kNames{"layer", "cells", "stream", "lstm",
                                                   "lstm_with_history"};
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(), "form must be a name such as 'cells', got '", name, "'");
  return static_cast<StateForm>(found - kNames.begin());
}

template <typename List, typename Function>
void set_per_layer(std::vector<Layer>& layers, const char* name, const List& list,
                   const Function& set) {
  TORCH_CHECK(list.size() <= 1 || list.size() == layers.size(), name, " must have 1 entry or ",
              layers.size(), ", one per layer, got ", list.size());
  for (std::size_t row = 0; row < layers.size() && !list.empty(); ++row) {
    set(layers[row], list[list.size() == 1 ? 0 : row]);
  }
}

/// The operator is given those of the layers with a window above 1.
std::vector<OptionalTensor> saved_per_layer(Layers layers, OptionalTensors saved) {
  std::vector<OptionalTensor> all;
  if (saved) {
    const auto is_wide = [](const Layer& layer) { return layer.window > 1; };
    TORCH_CHECK(std::ssize(*saved) == std::ranges::count_if(layers, is_wide),
                "saved_inputs must hold a tensor for each layer with a window above 1, got ",
                saved->size());
    const at::Tensor* next = saved->begin();
    for (const Layer& layer : layers) {
      all.push_back(is_wide(layer) ? OptionalTensor(*next++) : std::nullopt);
    }
  }
  return all;
}

}  // namespace

std::optional<Packing> as_packing(OptionalTensors parts) {
  if (!parts) {
    return std::nullopt;
  }
  TORCH_CHECK(parts->size() == 1 || parts->size() == 3, "packing must hold 1 tensor or 3, got ",
              parts->size());
  return parts->size() == 1 ? Packing{(*parts)[0]} : Packing{(*parts)[0], (*parts)[1], (*parts)[2]};
}

std::vector<at::Tensor> stack_operator(
    const at::Tensor& input, at::TensorList weights, at::TensorList biases, std::string_view form,
    at::IntArrayRef windows, at::ArrayRef<double> zoneouts, const OptionalTensor& cell,
    const OptionalTensor& last_output, const OptionalTensor& history, const OptionalTensor& lengths,
    const OptionalTensor& resets, bool training, bool batch_first, bool bidirectional,
    double dropout, OptionalTensors projections, OptionalTensors conditions,
    OptionalTensors saved_inputs, OptionalTensors packing, std::string_view poolings,
    at::IntArrayRef reversed, bool dense, bool feeds_more, OptionalTensors cell_weights,
    OptionalTensors cell_biases, std::int64_t chunks) {
  const StackOptions options{form_named(form), bidirectional, dense, dropout, training, feeds_more};
  std::vector<Layer> layers;
  layers.reserve(weights.size());
  for (const at::Tensor& weight : weights) {
    layers.push_back(options.is_lstm()
                         ? lstm_layer(weight, layers.size(), options)
                         : Layer{.weight = weight, .pooling = {.training = training}});
  }
  const at::TensorList none;
  set_per_layer(layers, "biases", biases,
                [](Layer& layer, const at::Tensor& bias) { layer.bias = bias; });
  set_per_layer(layers, "projections", projections.value_or(none),
                [](Layer& layer, const at::Tensor& projection) { layer.projection = projection; });
  set_per_layer(layers, "conditions", conditions.value_or(none),
                [](Layer& layer, const at::Tensor& condition) { layer.condition = condition; });
  set_per_layer(layers, "windows", windows,
                [](Layer& layer, std::int64_t width) { layer.window = width; });
  set_per_layer(layers, "zoneouts", zoneouts,
                [](Layer& layer, double zoneout) { layer.pooling.zoneout = zoneout; });
  set_per_layer(
      layers, "poolings", c10::split(poolings, ' '),
      [](Layer& layer, std::string_view name) { layer.pooling.rule = pooling_named(name); });
  set_per_layer(layers, "reversed", reversed,
                [](Layer& layer, std::int64_t reverse) { layer.reverse = reverse != 0; });
  set_per_layer(layers, "cell_weights", cell_weights.value_or(none), add_second_stage);
  set_per_layer(layers, "cell_biases", cell_biases.value_or(none), add_bias);
  std::optional<Pipelining> pipelining;
  if (chunks > 0) {
    pipelining.emplace(chunks);
  }
  return stack({input, lengths, resets, as_packing(packing), batch_first}, layers,
               {cell, last_output, history, saved_per_layer(layers, saved_inputs)}, options);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_stack", TORCH_FN(stack_operator));
}

}  // namespace torchqrnn::ops
