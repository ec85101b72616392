// A kind of layer: its stages, their rules and rows, and whose conventions it follows. The modules
// of both languages and every operator ask here.
#pragma once

#include "ops/scan/scan.h"

namespace torchqrnn::ops {

using kernels::kCellTaps;

/// The first stage's gates read the layer's input. A second one's also read the first one's cells,
/// through a weight of their own, and its cell is the output.
template <typename Value>
using PerStage = std::array<Value, 2>;

struct Kind {
  std::string_view name;
  int stages;
  PerStage<Rule> rules;
  /// As in nn.LSTM, σ(F) is the share kept, TF32 follows cuDNN's switch, and the state is (h, c).
  bool is_lstm = false;
  /// The output is [h, c], and the caller's state is the last output, as in nn.GRU.
  bool is_gru = false;

  Precision precision() const { return is_lstm ? Precision::OfLstm : Precision::OfLinear; }
  std::int64_t rows(int stage, std::int64_t units) const { return rules[stage].gates * units; }

  /// Returns each stage's units, which follow from the weights. It checks those against each other.
  PerStage<std::int64_t> units(at::TensorList weights, std::int64_t window) const;

  std::int64_t output_size(PerStage<std::int64_t> units) const {
    return units[stages - 1] + (is_gru ? units[0] : 0);
  }

  /// A turning rule damps Θ's rows, and the kernels undo that for the bias. A bias that they are
  /// not told of, because it is already in the gates, must be multiplied by these factors instead.
  at::Tensor bias_factors(PerStage<std::int64_t> units, const at::Tensor& like) const;

  /// Lists a layer's parameters, with nn.LSTM's names and order. `inputs` counts every tap.
  std::vector<std::pair<std::string, std::vector<std::int64_t>>> parameter_shapes(
      std::int64_t inputs, std::int64_t hidden_size, std::int64_t proj_size, bool bias) const;
};

/// Stored programs hold these names.
inline constexpr std::array kKinds{
    Kind{"f", 1, {Rules::of<kernels::FPooling>()}},
    Kind{"fo", 1, {Rules::of<kernels::FoPooling>()}},
    Kind{"ifo", 1, {Rules::of<kernels::IfoPooling>()}},
    Kind{"lstm", 1, {Rules::of<kernels::FoPooling>()}, true},
    Kind{"two_stages", 2, {Rules::of<kernels::FPooling>(), Rules::of<kernels::FPooling>()}, true},
    Kind{"quasi_lstm",
         2,
         {Rules::of<kernels::TurningPooling>(), Rules::of<kernels::GatedPooling>()},
         true},
    Kind{"quasi_gru",
         2,
         {Rules::of<kernels::TurningPooling>(), Rules::of<kernels::GatedPooling>()},
         true,
         true},
};

const Kind& kind_named(std::string_view name);

/// The `pool` operator chooses among f, fo and ifo by their number of gates.
const Kind& kind_with_gates(std::int64_t gate_count);

/// Returns a weight's size as a number. It is fixed even in a graph whose other sizes are symbolic.
inline std::int64_t fixed_size(const at::Tensor& weight, int dim) {
  const c10::SymInt size = weight.sym_size(dim);
  return size.is_heap_allocated() ? size.guard_int(__FILE__, __LINE__) : size.as_int_unchecked();
}

}  // namespace torchqrnn::ops
