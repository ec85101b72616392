// A layer is three steps: window, linear map and pooling.
#pragma once

#include "ops/linear/linear.h"
#include "ops/scan/scan.h"

namespace torchqrnn::ops {

struct Pooling {
  Rule rule = Rules::of<kernels::FoPooling>();
  double zoneout = 0;
  bool training = false;
  bool lstm_sign = false;  ///< σ(F) is the share kept.

  ScanOptions scan_options() const { return {rule, training ? 1 : 1 - zoneout, lstm_sign}; }

  /// Undefined unless zoneout acts. It has the first two sizes of `steps`.
  at::Tensor draw_mask(const at::Tensor& steps, const c10::SymInt& units) const;
};

/// "f", "fo" or "ifo".
Rule pooling_named(std::string_view name);

/// How the `pool` operator and the first release choose among those three.
Rule pooling_with_gates(std::int64_t gate_count);

using kernels::kCellTaps;

struct Layer {
  at::Tensor weight;            ///< (gates · H, window · I), and below it the second stage's rows.
  OptionalTensor bias{};        ///< One for each row.
  OptionalTensor condition{};   ///< (B, gates · H), added to the gates of every step.
  OptionalTensor projection{};  ///< (P, H), applied to the output.
  /// (2P, 2H). With it, the output comes from a second f-pooling, whose gates also read the cells.
  OptionalTensor cell_weight{};
  std::int64_t window = 1;
  bool reverse = false;
  Precision precision = Precision::OfLinear;
  Pooling pooling{};
  /// Torch's packed forms of `weight` with `bias`, and then of `cell_weight` or `projection`. With
  /// them, those tensors only give their shapes.
  const c10::IValue* quantized = nullptr;

  bool has_two_stages() const { return is_given(cell_weight); }
  c10::SymInt input_size() const { return weight.sym_size(1) / window; }
  c10::SymInt cell_size() const {
    return has_two_stages() ? cell_weight->sym_size(1) / kCellTaps
                            : weight.sym_size(0) / pooling.rule.gates;
  }
  c10::SymInt output_size() const {
    if (has_two_stages()) {
      return cell_weight->sym_size(0) / pooling.rule.gates;
    }
    return is_given(projection) ? projection->sym_size(0) : cell_size();
  }
  c10::SymInt history_size() const { return input_size() * (window - 1); }

  /// The options, and the tensors against each other. The sizes above need it first.
  void check() const;
};

using Layers = c10::ArrayRef<Layer>;

/// What stands before a layer's first step. A missing part is zeros.
struct Start {
  OptionalTensor cell{};
  OptionalTensor history{};
  OptionalTensor output{};  ///< The cell of a second stage.
};

/// Zoneout's, for each stage.
using Masks = std::array<at::Tensor, 2>;

struct Pooled {
  at::Tensor output;
  at::Tensor last_cell;    ///< (1, B, H), in float32 at least.
  at::Tensor last_output;  ///< (1, B, H)
};

/// What the linear map is applied to. It is the input itself where that will do.
at::Tensor layer_input(const SequenceLayout& layout, const at::Tensor& input,
                       const OptionalTensor& history, std::int64_t width);

/// Scans, with a new zoneout mask unless one is given.
Pooled pool(const SequenceLayout& layout, const at::Tensor& gates, const OptionalTensor& cell,
            const Pooling& pooling, const at::Tensor& mask = {});

/// All but the projection. The caller has checked the arguments, and turned the layout in the
/// layer's direction.
Pooled run_layer(const SequenceLayout& layout, const at::Tensor& input, const Layer& layer,
                 const Start& start, const Masks& masks = {});

/// Applies the layer's projection, if it has one.
void project(const SequenceLayout& layout, const Layer& layer, Pooled& pooled);

}  // namespace torchqrnn::ops
