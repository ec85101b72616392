// `_run_stack`: `stack` as one flat call, since small steps are bound by the host.
#pragma once

#include <c10/util/StringUtil.h>

#include "ops/layers/pipeline.h"
#include "ops/layers/stack.h"

namespace torchqrnn::ops {

/// A list of options has one entry per layer, or one for all.
template <typename List>
auto of_layer(const char* name, const List& list, std::size_t row, std::size_t layers) {
  TORCH_CHECK(list.size() == 1 || list.size() == layers, name, " must have 1 entry or ", layers,
              ", one per layer, got ", list.size());
  return list[list.size() == 1 ? 0 : row];
}

/// `parameters` holds each layer's in turn, which `names` lists with spaces between them, as
/// `kinds` does its entries. `saved_inputs`
/// are the histories of the layers with a window above 1. Positive `chunks` make a pipeline.
inline std::vector<at::Tensor> stack_operator(
    const at::Tensor& input, const OptionalTensor& lengths, const OptionalTensor& resets,
    OptionalTensors packing, at::TensorList parameters, std::string_view names,
    std::string_view kinds, at::IntArrayRef windows, at::IntArrayRef reversed,
    at::ArrayRef<double> zoneouts, bool training, bool batch_first, std::string_view form,
    const OptionalTensor& cell, const OptionalTensor& last_output, const OptionalTensor& history,
    OptionalTensors saved_inputs, bool bidirectional, bool dense, double dropout, bool feeds_more,
    std::int64_t chunks) {
  const std::vector<std::string_view> own_names = c10::split(names, ' ');
  const std::vector<std::string_view> own_kinds = c10::split(kinds, ' ');
  TORCH_CHECK(!own_names.empty() && parameters.size() % own_names.size() == 0,
              "parameters must hold each of '", names, "' for each layer, got ", parameters.size());
  const std::size_t count = parameters.size() / own_names.size();
  c10::SmallVector<Layer, 4> layers;
  StackState state{{cell, last_output}, history};
  at::TensorList saved = saved_inputs.value_or(at::TensorList());
  for (std::size_t row = 0; row < count; ++row) {
    Layer& layer = layers.emplace_back(Layer{&kind_named(of_layer("kinds", own_kinds, row, count)),
                                             of_layer("windows", windows, row, count),
                                             of_layer("reversed", reversed, row, count) != 0,
                                             of_layer("zoneouts", zoneouts, row, count), training});
    for (std::size_t index = 0; index < own_names.size(); ++index) {
      layer.with(own_names[index], parameters[row * own_names.size() + index]);
    }
    if (saved_inputs && layer.window > 1) {
      TORCH_CHECK(!saved.empty(), "saved_inputs must have a tensor for each window above 1");
      state.histories.resize(count);
      state.histories[row] = std::exchange(saved, saved.slice(1)).front();
    }
  }
  TORCH_CHECK(saved.empty(), "saved_inputs must have a tensor only for each window above 1");
  // Python checks this itself, but TorchScript cannot.
  if (form == "layer_with_prev_x") {
    check_can_keep_history(input);
    form = "layer";
  }
  constexpr std::array<std::string_view, 3> kForms{"layer", "cells", "with_history"};
  const auto* found = std::ranges::find(kForms, form);
  TORCH_CHECK_VALUE(found != kForms.end(), "form must be a name such as 'cells', got '", form, "'");
  std::optional<Pipelining> pipelining;
  if (chunks > 0) {
    pipelining.emplace(chunks);
  }
  return as_list(stack({input, lengths, resets, as_packing(packing), batch_first}, layers, state,
                       static_cast<StateForm>(found - kForms.begin()),
                       {bidirectional, dense, dropout, training, feeds_more}));
}

}  // namespace torchqrnn::ops
