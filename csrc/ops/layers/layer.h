// One direction of one layer, as a module describes it.
#pragma once

#include "ops/kinds/kind.h"

namespace torchqrnn::ops {

struct Layer {
  const Kind* kind = nullptr;
  std::int64_t window = 1;
  bool reverse = false;
  double zoneout = 0;
  bool training = false;
  PerStage<at::Tensor> weights{};
  at::Tensor bias{};        ///< Optional. With a condition it has a row for each sequence.
  at::Tensor addend{};      ///< Optional: a second bias.
  at::Tensor projection{};  ///< Optional (P, H), applied to the output.
  /// Torch's packed form of each weight, and then of the projection. With them, those tensors only
  /// give their shapes.
  const c10::IValue* quantized = nullptr;

  /// Takes a parameter whose name starts as one of its kind's does, the first weight first. A
  /// "condition" is (B, rows), and is added to the gates of every step.
  Layer& with(std::string_view name, const at::Tensor& parameter);

  bool has_condition() const { return bias.defined() && bias.dim() == 2; }
  std::int64_t input_size() const { return fixed_size(weights[0], 1) / window; }
  std::int64_t history_size() const { return input_size() * (window - 1); }
  PerStage<std::int64_t> units() const { return kind->units(weights, window); }
  std::int64_t output_size() const {
    return projection.defined() ? fixed_size(projection, 0) : kind->output_size(units());
  }
  /// Of h.
  std::int64_t last_output_size() const { return kind->is_gru ? units()[1] : output_size(); }
};

bool is_layer_parameter(std::string_view name);

using Layers = c10::ArrayRef<Layer>;

}  // namespace torchqrnn::ops
