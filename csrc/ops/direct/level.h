// A level is the one or two layers that read the same input, and write one output side by side.
#pragma once

#include <array>

#include "kernels/cuda/path.h"
#include "ops/direct/direct.h"

namespace torchqrnn::ops::direct {

using kernels::cuda::Path;

template <typename Value>
using PerDirection = std::array<Value, 2>;

struct Level {
  SequenceLayout layout;
  Layers layers;
  at::ScalarType dtype;  ///< Of the products and the output.
  bool tf32 = false;
  Path path = Path::Portable;
  PerDirection<at::Tensor> histories{};
  PerDirection<at::Tensor> masks{};

  int directions() const { return static_cast<int>(layers.size()); }
  const Rule& rule() const { return layers[0].pooling.rule; }
  std::int64_t window() const { return layers[0].window; }
  std::int64_t features() const { return layers[0].weight.size(1) / window(); }
  std::int64_t gate_rows() const { return layers[0].weight.size(0); }
  std::int64_t units() const { return gate_rows() / rule().gates; }
  bool has_bias() const { return is_given(layers[0].bias); }
  ScanOptions scan_options() const { return layers[0].pooling.scan_options(); }

  SequenceLayout layout_of(int direction) const {
    SequenceLayout turned = layout;
    turned.reverse = layers[direction].reverse;
    return turned;
  }
};

/// The states of a whole run, each contiguous (layers, B, H) or missing, from a level's row on.
struct States {
  const at::Tensor& entering;  ///< The first cells, or the gradient of the last.
  const at::Tensor& leaving;   ///< The last cells, or the gradient of the first.
  const at::Tensor& last_outputs;  ///< Or their gradient.
  std::int64_t row;
  const at::Tensor& first_cells = entering;

  void* of(const at::Tensor& all, int direction) const;
};

/// What forward leaves for backward.
struct Kept {
  at::Tensor input;  ///< As the products read it.
  PerDirection<at::Tensor> gates;
  PerDirection<at::Tensor> checkpoints;
};

struct Wanted {
  bool input = false;  ///< And the histories.
  bool weights = false;
  bool biases = false;
};

struct Grads {
  at::ScalarType input_type;  ///< What the input's should be, where that costs nothing.
  at::Tensor input{};
  PerDirection<at::Tensor> weights{};
  PerDirection<at::Tensor> biases{};
  PerDirection<at::Tensor> histories{};
};

/// Chooses the level's path, and returns its output. Only training has something to keep.
at::Tensor forward(Level& level, const at::Tensor& input, const States& states, Kept* kept);

void backward(const Level& level, const Kept& kept, const at::Tensor& output_grad,
              const States& states, const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::direct
