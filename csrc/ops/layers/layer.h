// A layer is three steps: window, linear map and fused pooling.
#pragma once

#include <tuple>

#include "ops/linear/linear.h"

namespace torchqrnn::ops {

struct LayerOptions {
  std::int64_t window = 1;
  std::int64_t gates = 3;  ///< 2, 3 or 4: f-, fo- or ifo-pooling.
  double zoneout = 0;
  bool training = false;
  bool reverse = false;
  bool batch_first = false;
  bool like_lstm = false;  ///< F has the LSTM's sign, and the product nn.LSTM's precision.
};

struct Pooled {
  at::Tensor output;
  at::Tensor last_cell;    ///< (1, B, H), in float32 at least.
  at::Tensor last_output;  ///< (1, B, H)
};

/// What the linear map is applied to. It is the input itself where that will do.
at::Tensor layer_input(const at::Tensor& input, const OptionalTensor& history,
                       const OptionalTensor& lengths, const LayerOptions& options);

Pooled pool(const at::Tensor& gates, const OptionalTensor& cell, const OptionalTensor& lengths,
            const LayerOptions& options);

/// Checks everything before it starts. `lengths` come from `checked_lengths`.
Pooled layer(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
             const OptionalTensor& cell, const OptionalTensor& history,
             const OptionalTensor& lengths, const LayerOptions& options);

/// A layer that carries a `QRNNState`: returns the output, the (1, B, H) cell and the (1, B, n)
/// history.
std::tuple<at::Tensor, at::Tensor, at::Tensor> stream_layer(
    const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
    const OptionalTensor& cell, const OptionalTensor& history, const OptionalTensor& lengths,
    const LayerOptions& options);

}  // namespace torchqrnn::ops
