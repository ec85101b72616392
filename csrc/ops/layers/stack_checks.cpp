#include "ops/layers/stack_checks.h"

namespace torchqrnn::ops {
namespace {

/// nn.LSTM raises ValueError for these two, and programs may catch it.
void check_like_lstm(const Batch& batch, const at::Tensor& weight) {
  const at::Tensor& input = batch.data;
  TORCH_CHECK(input.defined(), "input must be a tensor, got an undefined one");
  TORCH_CHECK_VALUE(input.scalar_type() == weight.scalar_type() || is_autocast(input),
                    "input must have the weights' dtype, ", dtype_name(weight.scalar_type()),
                    ", got ", dtype_name(input.scalar_type()));
  TORCH_CHECK_VALUE(input.dim() == 2 || input.dim() == 3 || batch.packing,
                    "input must have 2 dimensions (unbatched) or 3, got ", input.dim());
}

void check_input(const Batch& batch, const Layer& first, const StackOptions& options) {
  const at::Tensor& input = batch.data;
  if (options.is_lstm()) {
    check_like_lstm(batch, first.weight);
  }
  if (!batch.packing && !options.is_lstm()) {
    return check_sequence("input", input, first.input_size());
  }
  check_floating("input", input);
  TORCH_CHECK(input.dim() == 0 || input.sym_size(-1) == first.input_size(), "input must have ",
              first.input_size(), " features, got ", input.sym_size(-1), " in shape ",
              input.sym_sizes());
}

}  // namespace

void check_layers(const Batch& batch, Layers layers, const StackOptions& options,
                  bool spans_devices) {
  TORCH_CHECK(!layers.empty() && layers.size() % options.directions() == 0,
              "a stack must have one weight per layer and direction, got ", layers.size());
  check_probability("dropout", options.dropout);
  for (const Layer& layer : layers) {
    layer.check();
  }
  check_input(batch, layers[0], options);
  c10::SymInt features = layers[0].input_size();
  c10::SymInt outputs = 0;
  for (std::size_t row = 0; row < layers.size(); ++row) {
    const Layer& layer = layers[row];
    const at::Tensor& like =
        spans_devices && row >= options.directions() && layer.weight.device() != batch.data.device()
            ? layer.weight
            : batch.data;
    check_matches_weight("input", like, layer.weight);
    if (layer.has_two_stages()) {
      TORCH_CHECK(options.is_lstm(), "only an LSTM's state holds the cells of two stages");
      check_matches_weight("input", like, *layer.cell_weight);
    }
    TORCH_CHECK(layer.input_size() == features, "the input of layer ", row / options.directions(),
                " must have ", layer.input_size(), " features, got ", features);
    TORCH_CHECK(layer.cell_size() == layers[0].cell_size() &&
                    layer.output_size() == layers[0].output_size(),
                "layers must share one hidden_size, as c_n stacks them, got ",
                layers[0].cell_size(), " and ", layer.cell_size());
    TORCH_CHECK(!is_given(layer.condition) || !(batch.packing || is_given(batch.lengths)),
                "a layer with a condition takes neither lengths nor a PackedSequence");
    outputs += layer.output_size();
    if ((row + 1) % options.directions() == 0) {
      features = std::exchange(outputs, 0) + (options.dense ? features : 0);
    }
  }
}

void check_stack_state(const at::Tensor& input, const std::optional<c10::SymInt>& sequences,
                       Layers layers, const StackState& state, const StackOptions& options) {
  const auto check = [&](const char* name, const OptionalTensor& part, c10::SymInt size) {
    if (is_given(part)) {
      c10::SymDimVector shape{std::ssize(layers), std::move(size)};
      if (sequences) {
        shape.insert(shape.begin() + 1, *sequences);
      }
      check_state(name, *part, shape, input);
    }
  };
  if (options.is_lstm()) {
    TORCH_CHECK(is_given(state.last_output) == is_given(state.cell),
                "hx must hold both h_0 and c_0");
    TORCH_CHECK(!options.bidirectional || !(options.returns_history() || is_given(state.history)),
                "a bidirectional stack cannot carry a history");
  }
  check("h_0", state.last_output, layers[0].output_size());
  if (options.form == StateForm::Layer && layers.size() == 1) {
    check_cell("hidden", state.cell, *sequences, layers[0].cell_size(), input);
  } else {
    const bool streams = options.form == StateForm::Stream;
    check(options.is_lstm() ? "c_0" : (streams ? "state.cell" : "hidden"), state.cell,
          layers[0].cell_size());
  }
  check(options.is_lstm() ? "history" : "state.history", state.history, widest_history(layers));

  TORCH_CHECK(state.saved_inputs.empty() || (state.saved_inputs.size() == layers.size() &&
                                             !options.is_lstm() && !options.returns_history()),
              "saved_inputs must be empty, or stand for each layer beside a state of cells alone");
  for (std::size_t row = 0; row < layers.size(); ++row) {
    const Layer& layer = layers[row];
    if (!state.saved_inputs.empty() && is_given(state.saved_inputs[row]) && layer.window > 1) {
      check_shape("saved_inputs", *state.saved_inputs[row],
                  {layer.window - 1, *sequences, layer.input_size()});
    }
    if (is_given(layer.condition)) {
      check_shape("condition", *layer.condition, {sequences.value_or(1), layer.weight.sym_size(0)});
    }
  }
}

c10::SymInt widest_history(Layers layers) {
  c10::SymInt widest = 0;
  for (const Layer& layer : layers) {
    widest = widest.max(layer.history_size());
  }
  return widest;
}

}  // namespace torchqrnn::ops
