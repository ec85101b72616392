// The stack as operators, which Python calls. Each is one flat call, since a small call's time is
// mostly spent on the host.
#include "ops/plain.h"

namespace torchqrnn::ops {
namespace {

/// A list of options has one entry per layer, or one for all.
template <typename List>
auto of_layer(const char* name, const List& list, std::size_t row, std::size_t layers) {
  TORCH_CHECK(list.size() == 1 || list.size() == layers, name, " must have 1 entry or ", layers,
              ", one per layer, got ", list.size());
  return list[list.size() == 1 ? 0 : row];
}

/// An LSTM's stack whose weights torch has quantized and packed.
///
/// `products` holds each layer's weight_ih, and after it any weight_hh or weight_hr. `shapes` holds
/// the rows and the columns of each. Programs from before `kind` say `two_stages`.
std::vector<at::Tensor> quantized_stack(
    const at::Tensor& input, const c10::IValue& products, at::IntArrayRef shapes, bool two_stages,
    bool projects, std::int64_t window, double zoneout, double dropout, bool training,
    bool batch_first, bool bidirectional, bool carry_history, const OptionalTensor& cell,
    const OptionalTensor& last_output, const OptionalTensor& history, const OptionalTensor& lengths,
    const OptionalTensor& resets, OptionalTensors packing, std::string_view kind_name) {
  TORCH_CHECK_TYPE(products.isList(), "products must be a list, got ", products.tagKind());
  const Kind& kind = kind_named(two_stages ? "two_stages" : kind_name);
  const c10::ArrayRef<c10::IValue> packed = products.toListRef();
  const std::size_t per_layer = kind.stages == 2 || projects ? 2 : 1;
  TORCH_CHECK(packed.size() % per_layer == 0 && shapes.size() == 2 * packed.size(),
              "products must hold ", per_layer, " per layer, and shapes two sizes for each");

  const at::Tensor zero = at::zeros({}, input.options());
  std::vector<Layer> layers;
  for (std::size_t index = 0; index < packed.size(); ++index) {
    const at::Tensor shape_alone = zero.expand(shapes.slice(2 * index, 2));
    if (index % per_layer == 0) {
      layers.push_back({&kind,
                        window,
                        bidirectional && layers.size() % 2 == 1,
                        zoneout,
                        training,
                        {shape_alone}});
    } else {
      layers.back().take(kind.stages == 2 ? "weight_hh" : "weight_hr", shape_alone);
    }
    layers.back().quantized[index % per_layer].packed_by_torch = &packed[index];
  }
  return as_list(stack({input, lengths, resets, as_packing(packing), batch_first}, layers,
                       {{cell, last_output}, history},
                       carry_history ? StateForm::WithHistory : StateForm::Cells,
                       {.bidirectional = bidirectional, .dropout = dropout, .training = training}));
}

}  // namespace

std::vector<at::Tensor> run_stack(const at::Tensor& input, const OptionalTensor& lengths,
                                  const OptionalTensor& resets, OptionalTensors packing,
                                  at::TensorList parameters, std::string_view names,
                                  std::string_view kinds, at::IntArrayRef windows,
                                  at::IntArrayRef reversed, at::ArrayRef<double> zoneouts,
                                  bool training, bool batch_first, std::string_view form,
                                  const OptionalTensor& cell, const OptionalTensor& last_output,
                                  const OptionalTensor& history, OptionalTensors saved_inputs,
                                  bool bidirectional, bool dense, double dropout, bool feeds_more,
                                  std::int64_t chunks) {
  const std::vector<std::string_view> parameter_names = c10::split(names, ' ');
  const std::vector<std::string_view> kind_names = c10::split(kinds, ' ');
  TORCH_CHECK(!parameter_names.empty() && parameters.size() % parameter_names.size() == 0,
              "parameters must hold each of '", names, "' for each layer, got ", parameters.size());
  const std::size_t count = parameters.size() / parameter_names.size();
  c10::SmallVector<Layer, 4> layers;
  std::vector<at::Tensor> conditions;
  StackState state{{cell, last_output}, history};
  at::TensorList saved = saved_inputs.value_or(at::TensorList());
  for (std::size_t row = 0; row < count; ++row) {
    Layer& layer = layers.emplace_back(Layer{&kind_named(of_layer("kinds", kind_names, row, count)),
                                             of_layer("windows", windows, row, count),
                                             of_layer("reversed", reversed, row, count) != 0,
                                             of_layer("zoneouts", zoneouts, row, count), training});
    for (std::size_t index = 0; index < parameter_names.size(); ++index) {
      const at::Tensor& parameter = parameters[row * parameter_names.size() + index];
      if (parameter_names[index] == "condition") {
        conditions.push_back(parameter);
      } else {
        TORCH_CHECK_VALUE(layer.take(parameter_names[index], parameter), "a layer has no ",
                          parameter_names[index]);
      }
    }
    if (saved_inputs && layer.window > 1) {
      TORCH_CHECK(!saved.empty(), "saved_inputs must have a tensor for each window above 1");
      state.histories.resize(count);
      state.histories[row] = std::exchange(saved, saved.slice(1)).front();
    }
  }
  TORCH_CHECK(saved.empty(), "saved_inputs must have a tensor only for each window above 1");
  const LoopOptions options{bidirectional, dense, dropout, training, feeds_more};
  // Older versions exported a decoder's lower layers as such a call.
  if (!conditions.empty()) {
    return as_list(run_decoder_layers(input, layers, conditions, state, batch_first, options));
  }
  constexpr std::array<std::string_view, 3> kForms{"layer", "cells", "with_history"};
  const auto* found = std::ranges::find(kForms, form);
  TORCH_CHECK_VALUE(found != kForms.end(), "form must be a name such as 'cells', got '", form, "'");
  Pipelining pipelining(chunks);
  const CurrentWrapper scope(chunks > 0 ? &pipelining : CurrentWrapper::get());
  return as_list(stack({input, lengths, resets, as_packing(packing), batch_first}, layers, state,
                       static_cast<StateForm>(found - kForms.begin()), options));
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_run_stack", TORCH_FN(run_stack));
  implement_composite(library, "_quantized_stack", TORCH_FN(quantized_stack));
}

}  // namespace torchqrnn::ops
