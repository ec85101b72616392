// `_quantized_stack`: DropInLSTM's stack, with torch's quantized products.
#include <ATen/ops/zeros.h>

#include "ops/common/dispatch.h"
#include "ops/layers/lstm.h"
#include "ops/layers/stack_operator.h"

namespace torchqrnn::ops {
namespace {

/// `products` holds each layer's weight_ih, and after it any weight_hh or weight_hr. `shapes` holds
/// the rows and the columns of each.
std::vector<at::Tensor> quantized_stack(
    const at::Tensor& input, const c10::IValue& products, at::IntArrayRef shapes, bool two_stages,
    bool projects, std::int64_t window, double zoneout, double dropout, bool training,
    bool batch_first, bool bidirectional, bool carry_history, const OptionalTensor& cell,
    const OptionalTensor& last_output, const OptionalTensor& history, const OptionalTensor& lengths,
    const OptionalTensor& resets, OptionalTensors packing) {
  TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat && !is_autocast(input),
              "input must be float32 on the CPU for a quantized layer, without autocast, got ",
              dtype_name(input.scalar_type()), " on ", input.device());
  TORCH_CHECK_TYPE(products.isList(), "products must be a list, got ", products.tagKind());
  const c10::ArrayRef<c10::IValue> packed = products.toListRef();
  const std::size_t per_layer = two_stages || projects ? 2 : 1;
  TORCH_CHECK(packed.size() % per_layer == 0 && shapes.size() == 2 * packed.size(),
              "products must hold ", per_layer, " per layer, and shapes two sizes for each");

  const at::Tensor zero = at::zeros({}, input.options());
  const auto shape_alone = [&](std::size_t product) {
    return zero.expand(shapes.slice(2 * product, 2));
  };
  const StackOptions options{.form = carry_history ? StateForm::LstmWithHistory : StateForm::Lstm,
                             .bidirectional = bidirectional,
                             .dropout = dropout,
                             .training = training};
  std::vector<Layer> layers;
  for (std::size_t first = 0; first < packed.size(); first += per_layer) {
    Layer& layer = layers.emplace_back(lstm_layer(shape_alone(first), layers.size(), options));
    layer.window = window;
    layer.pooling.zoneout = zoneout;
    layer.quantized = &packed[first];
    if (two_stages) {
      add_second_stage(layer, shape_alone(first + 1));
    } else if (projects) {
      layer.projection = shape_alone(first + 1);
    }
  }
  return stack({input, lengths, resets, as_packing(packing), batch_first}, layers,
               {cell, last_output, history}, options);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_quantized_stack", TORCH_FN(quantized_stack));
}

}  // namespace torchqrnn::ops
