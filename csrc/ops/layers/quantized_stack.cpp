// `_quantized_stack`: an LSTM's stack, with torch's quantized products.
#include <ATen/ops/zeros.h>

#include "ops/common/dispatch.h"
#include "ops/layers/stack.h"

namespace torchqrnn::ops {
namespace {

/// `products` holds each layer's weight_ih, and after it any weight_hh or weight_hr. `shapes` holds
/// the rows and the columns of each. Programs from before `kind` say `two_stages`.
std::vector<at::Tensor> quantized_stack(
    const at::Tensor& input, const c10::IValue& products, at::IntArrayRef shapes, bool two_stages,
    bool projects, std::int64_t window, double zoneout, double dropout, bool training,
    bool batch_first, bool bidirectional, bool carry_history, const OptionalTensor& cell,
    const OptionalTensor& last_output, const OptionalTensor& history, const OptionalTensor& lengths,
    const OptionalTensor& resets, OptionalTensors packing, std::string_view kind_name) {
  TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat && !is_autocast(input),
              "input must be float32 on the CPU for a quantized layer, without autocast, got ",
              dtype_name(input.scalar_type()), " on ", input.device());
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
      layers.back().quantized = &packed[index];
    } else {
      layers.back().with(kind.stages == 2 ? "weight_hh" : "weight_hr", shape_alone);
    }
  }
  return as_list(stack({input, lengths, resets, as_packing(packing), batch_first}, layers,
                       {{cell, last_output}, history},
                       carry_history ? StateForm::WithHistory : StateForm::Cells,
                       {.bidirectional = bidirectional, .dropout = dropout, .training = training}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_quantized_stack", TORCH_FN(quantized_stack));
}

}  // namespace torchqrnn::ops
