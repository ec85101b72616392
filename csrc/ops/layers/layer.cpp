#include "ops/layers/layer.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "ops/common/dispatch.h"
#include "ops/linear/quantized.h"
#include "ops/sequence/scan_log.h"
#include "ops/sequence/steps.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {
namespace {

/// For gates that did not come from `run_layer`.
std::tuple<at::Tensor, at::Tensor> checked_pool(const SequenceLayout& layout,
                                                const at::Tensor& gates, const OptionalTensor& cell,
                                                const Pooling& pooling) {
  check_probability("zoneout", pooling.zoneout);
  check_sequence("gates", gates);
  layout.check(gates);
  check_cell("hidden", cell, layout.sequences(gates), gates.sym_size(2) / pooling.rule.gates,
             gates);
  ScanLog::note(layout, gates);
  Pooled pooled = pool(layout, gates, cell, pooling);
  return {std::move(pooled.output), std::move(pooled.last_cell)};
}

std::tuple<at::Tensor, at::Tensor> sequence_pool(const SequenceLayout& layout,
                                                 const at::Tensor& gates,
                                                 const OptionalTensor& cell,
                                                 std::string_view pooling, double zoneout,
                                                 bool training) {
  return checked_pool(layout, gates, cell, {pooling_named(pooling), zoneout, training});
}

std::tuple<at::Tensor, at::Tensor> public_pool(const at::Tensor& gates, const OptionalTensor& cell,
                                               const OptionalTensor& lengths,
                                               std::int64_t gate_count, double zoneout,
                                               bool training, bool reverse, bool batch_first) {
  return checked_pool({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, gates,
                      cell, {pooling_with_gates(gate_count), zoneout, training});
}

void check_second_stage(const Layer& layer) {
  const at::Tensor& cells = *layer.cell_weight;
  TORCH_CHECK(layer.pooling.rule.number == Rules::of<kernels::FPooling>().number &&
                  !is_given(layer.projection),
              "a layer of two stages must have f-pooling and no projection");
  TORCH_CHECK(cells.dim() == 2 && cells.sym_size(0) % 2 == 0 && cells.sym_size(1) % 2 == 0 &&
                  cells.sym_size(0) + cells.sym_size(1) == layer.weight.sym_size(0),
              "weight_hh must have shape [2 * output_size, 2 * hidden_size], which add up to the ",
              layer.weight.sym_size(0), " rows of weight_ih, got ", cells.sym_sizes());
}

/// By `cell_weight` or `projection`.
at::Tensor second_product(const Layer& layer, const at::Tensor& input, const at::Tensor& weight) {
  return layer.quantized != nullptr ? quantized_linear(input, layer.quantized[1])
                                    : linear_map(input, weight, {}, layer.precision);
}

Pooled pool_twice(const SequenceLayout& layout, const at::Tensor& gates, const Layer& layer,
                  const Start& start, const Masks& masks) {
  const at::Tensor& weight = *layer.cell_weight;
  const std::vector<at::Tensor> parts =
      gates.split_with_sizes_symint({weight.sym_size(1), weight.sym_size(0)}, 2);
  Pooled first = pool(layout, parts[0], start.cell, layer.pooling, masks[0]);
  const at::Tensor cells = layer_input(layout, first.output, start.cell, kCellTaps);
  Pooled second = pool(layout, parts[1] + second_product(layer, cells, weight), start.output,
                       layer.pooling, masks[1]);
  return {std::move(second.output), std::move(first.last_cell), std::move(second.last_output)};
}

}  // namespace

Rule pooling_named(std::string_view name) {
  static constexpr auto kRules = Rules::all();
  const auto* found = std::ranges::find_if(
      kRules, [&](const Rule& rule) { return rule.is_pooling && rule.name == name; });
  TORCH_CHECK_VALUE(found != kRules.end(), "pooling must be a name such as 'fo', got '", name, "'");
  return *found;
}

Rule pooling_with_gates(std::int64_t gate_count) {
  TORCH_CHECK_VALUE(gate_count >= 2 && gate_count <= 4, "gate_count must be 2, 3 or 4, got ",
                    gate_count);
  return pooling_named(std::array{"f", "fo", "ifo"}[gate_count - 2]);
}

void Layer::check() const {
  check_positive("window", window);
  check_probability("zoneout", pooling.zoneout);
  check_floating("weight", weight);
  const int gates = pooling.rule.gates;
  TORCH_CHECK(
      weight.dim() == 2 && weight.sym_size(0) % gates == 0 && weight.sym_size(1) % window == 0,
      "weight must have shape [", gates, " * hidden_size, ", window, " * input_size], got ",
      weight.sym_sizes());
  if (is_given(bias)) {
    check_shape("bias", *bias, {weight.sym_size(0)});
  }
  if (has_two_stages()) {
    check_second_stage(*this);
  }
  TORCH_CHECK(
      !is_given(projection) || (projection->dim() == 2 && projection->sym_size(1) == cell_size()),
      "projection must have shape [proj_size, ", cell_size(), "], got ", projection->sym_sizes());
}

at::Tensor layer_input(const SequenceLayout& layout, const at::Tensor& input,
                       const OptionalTensor& history, std::int64_t width) {
  // Padding may hold NaN, which must not reach the weight's gradient.
  if (width == 1 && !layout.has_padding()) {
    return input;
  }
  return window(layout, input, cast_if_given(history, input.scalar_type()), width);
}

at::Tensor Pooling::draw_mask(const at::Tensor& steps, const c10::SymInt& units) const {
  if (!training || zoneout == 0) {
    return {};
  }
  return steps
      .new_empty_symint({steps.sym_size(0), steps.sym_size(1), units},
                        steps.options().dtype(at::kBool))
      .bernoulli_(1 - zoneout);
}

Pooled pool(const SequenceLayout& layout, const at::Tensor& gates, const OptionalTensor& cell,
            const Pooling& pooling, const at::Tensor& mask) {
  const ScanInputs inputs{
      .x = gates,
      .cell = cast_if_given(cell, at::toOpMathType(gates.scalar_type())),
      .mask = if_defined(mask.defined()
                             ? mask
                             : pooling.draw_mask(gates, gates.sym_size(2) / pooling.rule.gates))};
  auto [output, last_cell, last_output, checkpoints] = scan(layout, inputs, pooling.scan_options());
  return {std::move(output), std::move(last_cell), std::move(last_output)};
}

Pooled run_layer(const SequenceLayout& layout, const at::Tensor& input, const Layer& layer,
                 const Start& start, const Masks& masks) {
  at::Tensor gates = layer_input(layout, input, start.history, layer.window);
  gates = layer.quantized != nullptr ? quantized_linear(gates, layer.quantized[0])
                                     : linear_map(gates, layer.weight, layer.bias, layer.precision);
  if (is_given(layer.condition)) {
    gates = gates + layer.condition->unsqueeze(layout.time_dim());
  }
  return layer.has_two_stages() ? pool_twice(layout, gates, layer, start, masks)
                                : pool(layout, gates, start.cell, layer.pooling, masks[0]);
}

void project(const SequenceLayout& layout, const Layer& layer, Pooled& pooled) {
  if (is_given(layer.projection)) {
    pooled.output = second_product(layer, pooled.output, *layer.projection);
    const at::Tensor none =
        pooled.output.new_zeros_symint({1, pooled.last_cell.sym_size(1), layer.output_size()});
    pooled.last_output = last_step(layout, layout.swap(pooled.output), none);
  }
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "pool", TORCH_FN(public_pool));
  implement_composite(library, "_sequence_pool", TORCH_FN(WithLayout<sequence_pool>::kernel));
}

}  // namespace torchqrnn::ops
