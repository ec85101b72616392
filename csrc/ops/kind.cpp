#include "ops/kind.h"

namespace torchqrnn::ops {

const Kind& kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kKinds, name, &Kind::name);
  TORCH_CHECK_VALUE(found != kKinds.end(), "a kind of layer must be a name such as 'fo', got '",
                    name, "'");
  return *found;
}

const Kind& kind_with_gates(std::int64_t gate_count) {
  TORCH_CHECK_VALUE(gate_count >= 2 && gate_count <= 4, "gate_count must be 2, 3 or 4, got ",
                    gate_count);
  return kind_named(std::array{"f", "fo", "ifo"}[gate_count - 2]);
}

PerStage<std::int64_t> Kind::units(at::TensorList weights, std::int64_t window) const {
  const at::Tensor& weight = weights[0];
  const int gates = rules[0].gates;
  check_positive("window", window);
  check_floating("weight", weight);
  TORCH_CHECK(weight.dim() == 2 && fixed_size(weight, 0) % gates == 0 &&
                  fixed_size(weight, 1) % window == 0,
              "weight must have shape [", gates, " * hidden_size, ", window, " * input_size], got ",
              weight.sym_sizes());
  if (stages == 1) {
    return {fixed_size(weight, 0) / gates};
  }
  const at::Tensor& second = weights[1];
  check_floating("weight_hh", second);
  PerStage<std::int64_t> all{-1};
  if (second.dim() == 2) {
    all = {fixed_size(second, 1) / kCellTaps, fixed_size(second, 0) / rules[1].gates};
  }
  TORCH_CHECK(rows(0, all[0]) + rows(1, all[1]) == fixed_size(weight, 0) &&
                  second.sym_numel() == rows(1, all[1]) * kCellTaps * all[0],
              "weight_hh must have shape [2 * output_size, 2 * hidden_size], which add up to the ",
              weight.sym_size(0), " rows of weight_ih, got ", second.sym_sizes());
  return all;
}

at::Tensor Kind::bias_factors(PerStage<std::int64_t> units, const at::Tensor& like) const {
  const std::int64_t turns = units[0] / 2;
  return at::constant_pad_nd(
      turning_constants(units[0], like).damping.narrow(0, 0, turns).reciprocal(),
      {rows(0, units[0]) - turns, rows(1, units[1])}, 1);
}

std::vector<std::pair<std::string, std::vector<std::int64_t>>> Kind::parameter_shapes(
    std::int64_t inputs, std::int64_t hidden_size, std::int64_t proj_size, bool bias) const {
  const bool two = stages == 2;
  if (is_gru) {
    TORCH_CHECK_VALUE(hidden_size >= 2,
                      "hidden_size must be at least 2, one unit for each stage, got ", hidden_size);
    proj_size = hidden_size - hidden_size / 2;
    hidden_size /= 2;
  }
  const std::int64_t second_rows = two ? rows(1, proj_size > 0 ? proj_size : hidden_size) : 0;
  const std::int64_t all_rows = rows(0, hidden_size) + second_rows;
  std::vector<std::pair<std::string, std::vector<std::int64_t>>> shapes;
  const auto add_if = [&](bool exists, const char* parameter, std::vector<std::int64_t> shape) {
    if (exists) {
      shapes.emplace_back(parameter, std::move(shape));
    }
  };
  add_if(true, "weight_ih", {all_rows, inputs});
  add_if(two, "weight_hh", {second_rows, kCellTaps * hidden_size});
  add_if(bias, "bias_ih", {all_rows});
  add_if(bias && two, "bias_hh", {all_rows});
  add_if(proj_size > 0 && !two, "weight_hr", {proj_size, hidden_size});
  return shapes;
}

}  // namespace torchqrnn::ops
