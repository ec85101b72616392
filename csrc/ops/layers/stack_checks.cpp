// What a stack refuses, so that a later layer cannot fail after an earlier one has drawn its masks.
#include "ops/layers/stack.h"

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

void check_input(const Batch& batch, const Layer& first) {
  const at::Tensor& input = batch.data;
  if (first.kind->is_lstm) {
    check_like_lstm(batch, first.weights[0]);
  } else if (!batch.packing) {
    return check_sequence("input", input, first.input_size());
  }
  check_floating("input", input);
  TORCH_CHECK(input.dim() == 0 || input.sym_size(-1) == first.input_size(), "input must have ",
              first.input_size(), " features, got ", input.sym_size(-1), " in shape ",
              input.sym_sizes());
}

/// Returns its sizes of cell and output.
std::array<std::int64_t, 2> check_layer(const Layer& layer) {
  check_probability("zoneout", layer.zoneout);
  const std::int64_t cells = layer.units()[0];
  const at::Tensor& projection = layer.projection;
  TORCH_CHECK(layer.kind->stages == 1 ? !layer.weights[1].defined() : !projection.defined(),
              "a layer of one stage has no weight_hh, and one of two no projection");
  TORCH_CHECK(!projection.defined() || (projection.dim() == 2 && projection.sym_size(1) == cells),
              "projection must have shape [proj_size, ", cells, "], got ", projection.sym_sizes());
  return {cells, layer.output_size()};
}

}  // namespace

void check_layers(const Batch& batch, Layers layers, const LoopOptions& options,
                  bool spans_devices) {
  TORCH_CHECK(!layers.empty() && layers.size() % options.directions() == 0,
              "a stack must have one weight per layer and direction, got ", layers.size());
  check_probability("dropout", options.dropout);
  const std::array<std::int64_t, 2> sizes = check_layer(layers[0]);
  check_input(batch, layers[0]);
  std::int64_t features = layers[0].input_size();
  for (std::size_t row = 0; row < layers.size(); ++row) {
    const Layer& layer = layers[row];
    const std::array<std::int64_t, 2> own = row == 0 ? sizes : check_layer(layer);
    const bool is_elsewhere = spans_devices && row >= options.directions() &&
                              layer.weights[0].device() != batch.data.device();
    for (int stage = 0; stage < layer.kind->stages; ++stage) {
      check_matches_weight("input", is_elsewhere ? layer.weights[0] : batch.data,
                           layer.weights[stage]);
    }
    TORCH_CHECK(layer.input_size() == features, "the input of layer ", row / options.directions(),
                " must have ", layer.input_size(), " features, got ", features);
    TORCH_CHECK(own == sizes, "layers must share one hidden_size, as c_n stacks them, got ",
                sizes[0], " and ", own[0]);
    TORCH_CHECK(layer.kind == layers[0].kind || !(layer.kind->is_lstm || layers[0].kind->is_lstm),
                "an LSTM's layers must be of one kind");
    TORCH_CHECK(!layer.has_condition() || !(batch.packing || is_given(batch.lengths)),
                "a layer with a condition takes neither lengths nor a PackedSequence");
    if ((row + 1) % options.directions() == 0) {
      features = sizes[1] * options.directions() + (options.dense ? features : 0);
    }
  }
}

void check_stack_state(const at::Tensor& input, const std::optional<c10::SymInt>& sequences,
                       Layers layers, const StackState& state, StateForm form) {
  const auto check = [&](const char* name, const OptionalTensor& part, std::int64_t size) {
    if (is_given(part)) {
      c10::SymDimVector shape{std::ssize(layers), size};
      if (sequences) {
        shape.insert(shape.begin() + 1, *sequences);
      }
      check_state(name, *part, shape, input);
    }
  };
  const Layer& first = layers[0];
  const bool is_lstm = first.kind->is_lstm;
  const bool with_history = form == StateForm::WithHistory;
  TORCH_CHECK(
      is_given(state.last_output) == (is_lstm && !first.kind->is_gru && is_given(state.cell)),
      "hx must hold both h_0 and c_0, and only an LSTM has h_0");
  TORCH_CHECK(!is_lstm || !with_history || std::ranges::none_of(layers, &Layer::reverse),
              "a bidirectional stack cannot carry a history");
  TORCH_CHECK(with_history ? state.histories.empty() : !is_given(state.history),
              "the histories must come in the form in which they are returned");
  check("h_0", state.last_output, first.output_size());
  if (form == StateForm::Layer && layers.size() == 1 && !is_lstm) {
    check_cell("hidden", state.cell, *sequences, first.units()[0], input);
  } else if (first.kind->is_gru) {
    check("hx", state.cell, first.output_size());
  } else {
    check(is_lstm ? "c_0" : (with_history ? "state.cell" : "hidden"), state.cell, first.units()[0]);
  }
  std::int64_t widest = 0;
  for (std::size_t row = 0; row < layers.size(); ++row) {
    const Layer& layer = layers[row];
    widest = std::max(widest, layer.history_size());
    if (!state.histories.empty() && is_given(state.histories[row]) && layer.window > 1) {
      check_shape("saved_inputs", *state.histories[row],
                  {layer.window - 1, sequences.value_or(1), layer.input_size()});
    }
    if (layer.has_condition()) {
      check_shape("condition", layer.bias, {sequences.value_or(1), layer.bias.sym_size(1)});
    }
  }
  check(is_lstm ? "history" : "state.history", state.history, widest);
}

}  // namespace torchqrnn::ops
