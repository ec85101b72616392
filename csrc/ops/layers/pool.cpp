#include "ops/layers/pool.h"

#include <ATen/OpMathType.h>

#include "ops/common/dispatch.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {
namespace {

std::tuple<at::Tensor, at::Tensor> public_pool(const at::Tensor& gates, const OptionalTensor& cell,
                                               const OptionalTensor& lengths,
                                               std::int64_t gate_count, double zoneout,
                                               bool training, bool reverse, bool batch_first) {
  if (is_given(lengths)) {
    inspected_lengths(*lengths, gates, batch_first, "lengths");
  }
  return pool({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, gates, cell,
              kind_with_gates(gate_count).name, zoneout, training);
}

}  // namespace

at::Tensor draw_mask(const at::Tensor& like, const at::Tensor& steps, const c10::SymInt& units,
                     double chance, const std::optional<at::Generator>& generator) {
  return like.new_empty_symint({steps.sym_size(0), steps.sym_size(1), units}, at::kBool)
      .bernoulli_(chance, generator);
}

std::tuple<at::Tensor, at::Tensor> pool(const SequenceLayout& layout, const at::Tensor& gates,
                                        const OptionalTensor& cell, std::string_view pooling,
                                        double zoneout, bool training) {
  const Kind& kind = kind_named(pooling);
  TORCH_CHECK_VALUE(!kind.is_lstm, "pooling must be a name such as 'fo', got '", pooling, "'");
  check_probability("zoneout", zoneout);
  check_sequence("gates", gates);
  layout.check(gates);
  const c10::SymInt units = gates.sym_size(2) / kind.rules[0].gates;
  check_cell("hidden", cell, layout.sequences(gates), units, gates);
  ScanInputs inputs{.x = gates, .cell = cast_if_given(cell, at::toOpMathType(gates.scalar_type()))};
  if (training && zoneout > 0) {
    inputs.mask = draw_mask(gates, gates, units, 1 - zoneout);
  }
  const ScanOutputs results = scan(layout, inputs, {kind.rules[0], training ? 1 : 1 - zoneout});
  return {std::get<0>(results), std::get<1>(results)};
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "pool", TORCH_FN(public_pool));
  implement_composite(library, "_sequence_pool", TORCH_FN(WithLayout<pool>::kernel));
}

}  // namespace torchqrnn::ops
