// `stack` first checks everything, so that a later layer cannot fail after an earlier one has drawn
// its masks. It then converts the caller's state for the loop, and the loop's back.
#include "ops/stack/stack.h"

#include "ops/sequence/window.h"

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
  if (first.quantized[0].defined()) {
    check_quantized_input(input);
  }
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

/// Returns the sizes of the layer's cell and of its output.
std::array<std::int64_t, 2> check_layer(const Layer& layer) {
  check_probability("zoneout", layer.zoneout);
  const std::int64_t cells = layer.units()[0];
  for (const at::Tensor& bias : layer.biases) {
    check_shape(&bias == layer.biases.data() ? "bias" : "bias_hh", bias,
                layer.weights[0].sym_size(0));
    check_matches_weight("bias", bias, layer.weights[0]);
  }
  const at::Tensor& projection = layer.projection;
  TORCH_CHECK(layer.kind->stages == 1 ? !layer.weights[1].defined() : !projection.defined(),
              "a layer of one stage has no weight_hh, and one of two no projection");
  TORCH_CHECK(!projection.defined() || (projection.dim() == 2 && projection.sym_size(1) == cells),
              "projection must have shape [proj_size, ", cells, "], got ", projection.sym_sizes());
  TORCH_CHECK(layer.quantized[1].defined() == (layer.quantized[0].defined() &&
                                               (layer.kind->stages == 2 || projection.defined())),
              "a layer's weights must all be quantized, or none of them");
  return {cells, layer.output_size()};
}

/// Checks the layers against each other, and against the input's features, dtype and device.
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
    const std::array<std::int64_t, 2> layer_sizes = row == 0 ? sizes : check_layer(layer);
    const bool is_elsewhere = spans_devices && row >= options.directions() &&
                              layer.weights[0].device() != batch.data.device();
    for (int stage = 0; stage < layer.kind->stages; ++stage) {
      check_matches_weight("input", is_elsewhere ? layer.weights[0] : batch.data,
                           layer.weights[stage]);
    }
    TORCH_CHECK(layer.input_size() == features, "the input of layer ", row / options.directions(),
                " must have ", layer.input_size(), " features, got ", features);
    TORCH_CHECK(layer_sizes == sizes, "layers must share one hidden_size, as c_n stacks them, got ",
                sizes[0], " and ", layer_sizes[0]);
    TORCH_CHECK(layer.kind == layers[0].kind || !(layer.kind->is_lstm || layers[0].kind->is_lstm),
                "an LSTM's layers must be of one kind");
    if ((row + 1) % options.directions() == 0) {
      features = sizes[1] * options.directions() + (options.dense ? features : 0);
    }
  }
}

/// An unbatched state has no `sequences`, and no batch dimension.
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
  }
  check(is_lstm ? "history" : "state.history", state.history, widest);
}

/// Converts the caller's state to the loop's.
State loops_state(const at::Tensor& input, Layers layers, const StackState& given, StateForm form,
                  std::size_t directions) {
  State state = given;
  if (is_given(state.cell) && state.cell->dim() == 2) {
    state.cell = state.cell->unsqueeze(0);
  }
  if (layers[0].kind->is_gru && is_given(state.cell)) {
    const auto [cells, outputs] = layers[0].units();
    const std::vector<at::Tensor> parts = state.cell->split({outputs, cells}, 2);
    state.last_output = parts[0];
    state.cell = parts[1];
  }
  if (layers[0].kind->stages == 1 && needs_grad({state.last_output})) {
    // One stage does not read h_0. The sum of nothing still gives it a gradient of zero, so that
    // DistributedDataParallel does not wait for one.
    state.cell =
        *state.cell + state.last_output->narrow(2, 0, 0).sum().to(state.cell->scalar_type());
  }
  for (std::size_t row = 0; row < state.histories.size(); ++row) {
    if (OptionalTensor& saved = state.histories[row]; is_given(saved) && layers[row].window > 1) {
      saved = saved->to(layers[row].weights[0].device(),
                        row < directions ? input.scalar_type() : gemm_type(input));
    } else {
      saved.reset();
    }
  }
  for (std::size_t row = 0; form == StateForm::WithHistory && row < layers.size(); ++row) {
    const Layer& layer = layers[row];
    state.histories.push_back(
        layer.window > 1 && is_given(given.history)
            ? OptionalTensor(layer_history(*given.history, row, layer.window, layer.input_size()))
            : std::nullopt);
  }
  return state;
}

/// Returns the histories as one tensor. It is never a view, which would keep a layer's whole input.
at::Tensor joined_history(const State& state, at::ScalarType dtype) {
  if (std::ranges::none_of(state.histories, is_given)) {
    return state.cell->new_empty_symint({state.cell->sym_size(0), state.cell->sym_size(1), 0},
                                        dtype);
  }
  c10::SmallVector<at::Tensor, 4> rows;
  for (const OptionalTensor& history : state.histories) {
    rows.push_back(is_given(history)
                       ? as_history_row(*history).to(state.cell->device(), dtype)
                       : state.cell->new_empty_symint({1, state.cell->sym_size(1), 0}, dtype));
  }
  return rows.size() == 1 ? rows[0].clone(at::MemoryFormat::Contiguous) : join_histories(rows);
}

/// True if the last cells are returned in half precision. Rounding them at every call would stall a
/// slowly changing cell, so only a half-precision module does it, and only if its caller's state is
/// no more precise.
bool returns_half_cells(const at::Tensor& input, const Layer& first, const StackState& given,
                        StateForm form) {
  const bool is_qrnn_state = form == StateForm::WithHistory && !first.kind->is_lstm;
  return !is_qrnn_state && c10::elementSize(state_type(input, given.cell)) == 2 &&
         c10::elementSize(state_type(input, given.last_output)) == 2;
}

at::Tensor dense_copy(const at::Tensor& view) {
  return view.clone(at::MemoryFormat::Contiguous);
}

/// Runs an unbatched input as a batch of one.
StackResult unbatched_stack(const Batch& single, Layers layers, const StackState& state,
                            StateForm form, const LoopOptions& options) {
  check_stack_state(single.data, std::nullopt, layers, state, form);
  Batch batch{.data = single.data.unsqueeze(1), .lengths_are_checked = single.lengths_are_checked};
  if (is_given(single.lengths)) {
    batch.lengths = single.lengths->dim() == 0 ? single.lengths->unsqueeze(0) : *single.lengths;
  }
  if (is_given(single.resets)) {
    batch.resets = checked_resets(*single.resets, single.data).unsqueeze(1);
  }
  const auto mapped = [](const StackState& parts, const auto& function) {
    return StackState{parts.map(function),
                      is_given(parts.history) ? function(*parts.history) : parts.history};
  };
  const StackResult result =
      stack(batch, layers, mapped(state, [](const at::Tensor& part) { return part.unsqueeze(1); }),
            form, options);
  return {result.output.squeeze(1),
          mapped(result.state, [](const at::Tensor& part) { return dense_copy(part.squeeze(1)); })};
}

}  // namespace

StackResult stack(const Batch& batch, Layers layers, const StackState& state, StateForm form,
                  LoopOptions options) {
  Wrapper* const wrapper = CurrentWrapper::get();
  check_layers(batch, layers, options, wrapper != nullptr && wrapper->begin());
  if (!batch.packing && batch.data.dim() == 2) {
    return unbatched_stack(batch, layers, state, form, options);
  }
  check_stack_state(batch.data, batch.sequences(), layers, state, form);
  const State first = loops_state(batch.data, layers, state, form, options.directions());
  const bool rounds_cells = returns_half_cells(batch.data, layers[0], state, form);
  // A wrapper passes cells from one call of the loop to the next, so they are rounded only here.
  options.rounds_cells = rounds_cells && wrapper == nullptr;
  auto [output, last] = wrapper != nullptr ? wrapper->run(batch, layers, first, options)
                                           : run_layers(batch, layers, first, options);
  if (rounds_cells && !options.rounds_cells) {
    last.cell = cast_if_given(last.cell, batch.data.scalar_type());
    last.last_output = cast_if_given(last.last_output, batch.data.scalar_type());
  }
  if (layers[0].kind->is_gru) {
    last.cell = at::cat({*std::exchange(last.last_output, {}), *last.cell}, 2);
  }
  if (form == StateForm::WithHistory) {
    const at::Tensor history = joined_history(last, state_type(batch.data, state.history));
    return {std::move(output), {{last.cell, last.last_output}, history}};
  }
  last.histories.resize(first.histories.size());
  return {std::move(output),
          {{last.cell, last.last_output,
            State{.histories = last.histories}.map(dense_copy).histories}}};
}

std::vector<at::Tensor> as_list(StackResult result) {
  StackState& state = result.state;
  std::vector<at::Tensor> list{std::move(result.output)};
  const auto add = [&](OptionalTensor& part) {
    if (is_given(part)) {
      list.push_back(std::move(*part));
    }
  };
  add(state.last_output);
  add(state.cell);
  add(state.history);
  std::ranges::for_each(state.histories, add);
  return list;
}

}  // namespace torchqrnn::ops
