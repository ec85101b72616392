// DropInLSTM's layers, for the stack.
#pragma once

#include "ops/layers/stack.h"

namespace torchqrnn::ops {

/// fo-pooling with the LSTM's sign, precision and order of directions.
inline Layer lstm_layer(const at::Tensor& weight, std::size_t row, const StackOptions& options) {
  return {.weight = weight,
          .reverse = row % options.directions() == 1,
          .precision = Precision::OfLstm,
          .pooling = {.training = options.training, .lstm_sign = true}};
}

/// One tensor per layer and direction. `biases` and `projections` may be empty.
struct LstmWeights {
  at::TensorList weights;
  at::TensorList biases;
  at::TensorList projections;
};

inline std::vector<Layer> lstm_layers(const LstmWeights& all, std::int64_t window, double zoneout,
                                      const StackOptions& options) {
  const auto entry = [&](at::TensorList list, std::size_t row) {
    TORCH_CHECK(list.empty() || list.size() == all.weights.size(),
                "weights, biases and projections must hold one tensor per layer and direction");
    return list.empty() ? std::nullopt : OptionalTensor(list[row]);
  };
  std::vector<Layer> layers;
  layers.reserve(all.weights.size());
  for (std::size_t row = 0; row < all.weights.size(); ++row) {
    Layer& layer = layers.emplace_back(lstm_layer(all.weights[row], row, options));
    layer.bias = entry(all.biases, row);
    layer.projection = entry(all.projections, row);
    layer.window = window;
    layer.pooling.zoneout = zoneout;
  }
  return layers;
}

}  // namespace torchqrnn::ops
