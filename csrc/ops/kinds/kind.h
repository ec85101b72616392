// A kind of layer: its stages, their rules and rows, and whose conventions it follows. The modules
// of both languages and every operator ask here.
#pragma once

#include <string>
#include <vector>

#include "ops/linear/linear.h"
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

  /// Each stage's, from its weight. Checks the weights against each other.
  PerStage<std::int64_t> units(at::TensorList weights, std::int64_t window) const;

  std::int64_t output_size(PerStage<std::int64_t> units) const {
    return units[stages - 1] + (is_gru ? units[0] : 0);
  }

  /// A turning rule damps what Θ holds, so a bias that it does not know of needs these factors.
  at::Tensor bias_factors(PerStage<std::int64_t> units, const at::Tensor& like) const;

  /// A layer's parameters, with nn.LSTM's names and order. `inputs` counts every tap of the window.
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

/// How the `pool` operator and the first release choose among f, fo and ifo.
const Kind& kind_with_gates(std::int64_t gate_count);

/// A weight's sizes are never left free, even in a graph whose other sizes are.
inline std::int64_t fixed_size(const at::Tensor& weight, int dim) {
  const c10::SymInt size = weight.sym_size(dim);
  return size.is_heap_allocated() ? size.guard_int(__FILE__, __LINE__) : size.as_int_unchecked();
}

}  // namespace torchqrnn::ops
