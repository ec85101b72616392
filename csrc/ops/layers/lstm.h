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

inline void add_second_stage(Layer& layer, const at::Tensor& weight_hh) {
  layer.cell_weight = weight_hh;
  layer.pooling.rule = Rules::of<kernels::FPooling>();
}

inline void add_bias(Layer& layer, const at::Tensor& bias_hh) {
  TORCH_CHECK(is_given(layer.bias), "bias_hh needs a bias_ih");
  check_shape("bias_hh", bias_hh, layer.bias->sym_sizes());
  layer.bias = layer.bias->add(bias_hh);
}

/// One tensor per layer and direction. All but `weights` may be empty.
struct LstmWeights {
  at::TensorList weights;
  at::TensorList biases;
  at::TensorList projections;
  at::TensorList cell_weights{};
  at::TensorList cell_biases{};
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
    if (const OptionalTensor weight = entry(all.cell_weights, row)) {
      add_second_stage(layer, *weight);
    }
    if (const OptionalTensor bias = entry(all.cell_biases, row)) {
      add_bias(layer, *bias);
    }
    layer.window = window;
    layer.pooling.zoneout = zoneout;
  }
  return layers;
}

}  // namespace torchqrnn::ops
