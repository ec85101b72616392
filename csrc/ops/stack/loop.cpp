// The engine's loop over layers. It arranges the batch, draws the masks, and applies whatever the
// operator pair does not: projections, dense connections, and the dropout between its calls.
#include "ops/levels/call.h"
#include "ops/linear.h"
#include "ops/plain.h"
#include "ops/sequence/window.h"

namespace torchqrnn::ops {
namespace {

using levels::joined;
using levels::Tensors;

bool share_a_call(const Layer& first, const Layer& other) {
  return first.kind == other.kind && first.zoneout == other.zoneout &&
         first.training == other.training && first.biases.size() == other.biases.size() &&
         !other.projection.defined();
}

/// Returns how many layers, from `row` on, the next call of the pair takes. It takes as many whole
/// levels as it can, since an autograd node for each would slow small stacks. Where not even one
/// level fits, it takes one direction alone.
std::size_t layers_of_next_call(Layers layers, std::size_t row, const LoopOptions& options) {
  const std::size_t directions = options.directions();
  const auto fits = [&](std::size_t first) {
    const Layer& last = layers[first + directions - 1];
    return share_a_call(layers[row], layers[first]) && share_a_call(layers[row], last) &&
           last.window == layers[first].window;
  };
  std::size_t end = row;
  while (row % directions == 0 && end < layers.size() && fits(end) &&
         (end == row || !options.dense) && end - row < levels::kMaxLayers) {
    end += directions;
  }
  return std::max<std::size_t>(end - row, 1);
}

class Loop {
 public:
  Loop(const SequenceLayout& layout, Layers layers, State first, const LoopOptions& options)
      : layout_(layout), layers_(layers), first_(std::move(first)), options_(options) {}

  Result run(at::Tensor features) {
    const at::Tensor input = features;
    Tensors outputs;
    for (std::size_t row = 0; row < layers_.size();) {
      const std::size_t count = layers_of_next_call(layers_, row, options_);
      outputs.push_back(call_pair(row, count, features));
      row += count;
      if (row % options_.directions() == 0) {
        at::Tensor output = joined(std::exchange(outputs, {}), 2);
        const bool feeds = row < layers_.size() || options_.feeds_more;
        output = feeds ? ops::dropout(output, options_) : output;
        features = feeds && options_.dense ? at::cat({features, output}, 2) : output;
      }
    }
    return {features, {joined(last_cells_, 0), last_outputs(input), std::move(histories_)}};
  }

 private:
  double dropout() const { return options_.training ? options_.dropout : 0; }

  /// A `Call` only refers to its lists, so this holds them.
  struct Lists {
    Tensors cells, histories, weights, biases, zoneout_masks, dropout_masks;
    at::DimVector windows, reversed;
    c10::SmallVector<QuantizedLinear, 4> quantized;
  };

  void add_state(Lists& lists, std::size_t row, std::size_t count, const at::Tensor& input) const {
    const State state = count == layers_.size() ? first_ : first_.of_layers(row, count);
    const at::ScalarType type = at::toOpMathType(gemm_type(input));
    for (int stage = 0; is_given(state.cell) && stage < layers_[row].kind->stages; ++stage) {
      const at::Tensor& cell = stage == 0 ? *state.cell : *state.last_output;
      lists.cells.push_back(cell.scalar_type() == type ? cell : cell.to(type));
    }
    for (std::size_t index = 0; index < count && std::ranges::any_of(state.histories, is_given);
         ++index) {
      if (const Layer& layer = layers_[row + index]; layer.window > 1) {
        lists.histories.push_back(
            is_given(state.histories[index])
                ? *state.histories[index]
                : zeros(input, {layer.window - 1, layout_.sequences(input), layer.input_size()}));
      }
    }
  }

  /// It draws the masks in the order in which the plain route does, so that a seed gives the same.
  void add_layer(Lists& lists, const Layer& layer, bool opens_level,
                 const at::Tensor& input) const {
    const auto draw = [&](std::int64_t units, double stopped) {
      // vmap may batch the weights alone, and draw for each of them.
      const at::Tensor& weight = layer.weights[0];
      return draw_mask(
          is_transformed({weight}) ? input.new_zeros({}) + weight.new_zeros({}) : input, input,
          units, 1 - stopped, options_.generator);
    };
    if (opens_level && !lists.windows.empty() && dropout() > 0) {
      lists.dropout_masks.push_back(draw(layer.input_size(), dropout()));
    }
    if (opens_level) {
      lists.windows.push_back(layer.window);
    }
    lists.reversed.push_back(layer.reverse ? 1 : 0);
    lists.biases.append(layer.biases);
    for (int stage = 0; stage < layer.kind->stages; ++stage) {
      lists.weights.push_back(layer.weights[stage]);
      if (layer.quantized[0].defined()) {
        lists.quantized.push_back(layer.quantized[stage]);
      }
      if (layer.training && layer.zoneout > 0) {
        lists.zoneout_masks.push_back(
            draw(layer.kind->rules[stage].cells(layer.units()[stage]), layer.zoneout));
      }
    }
  }

  /// Runs the layers [row, row + count), keeps their last states, and returns their output.
  at::Tensor call_pair(std::size_t row, std::size_t count, const at::Tensor& input) {
    const Layers layers = layers_.slice(row, count);
    const Layer& first = layers[0];
    const std::size_t directions = std::min(count, options_.directions());
    Lists lists;
    add_state(lists, row, count, input);
    for (std::size_t index = 0; index < count; ++index) {
      add_layer(lists, layers[index], index % directions == 0, input);
    }
    const bool returns_inputs = !first_.histories.empty() &&
                                std::ranges::any_of(layers.slice(directions), &Layer::history_size);
    const levels::Call call{input,
                            lists.cells,
                            lists.histories,
                            lists.weights,
                            lists.biases,
                            lists.zoneout_masks,
                            lists.dropout_masks,
                            first.kind->name,
                            lists.windows,
                            lists.reversed,
                            first.training ? 1 : 1 - first.zoneout,
                            dropout(),
                            gemm_type(input),
                            options_.rounds_cells,
                            returns_inputs,
                            {},
                            layout_,
                            lists.quantized};
    std::vector<at::Tensor> results = levels::forward(call);
    for (std::size_t index = 0; index < count && !first_.histories.empty(); ++index) {
      const Layer& layer = layers[index];
      histories_.emplace_back();
      if (layer.window > 1) {
        const std::size_t depth = index / directions;
        histories_.back() =
            latest_inputs(layout_.directed(layer.reverse),
                          depth == 0 ? input : results[levels::kLaterInputs + depth - 1],
                          first_.histories[row + index], layer.window);
      }
    }
    if (first.projection.defined()) {
      project(first, results[levels::kOutput], results[levels::kLastOutputs]);
    }
    last_cells_.push_back(std::move(results[levels::kLastCells]));
    last_outputs_.push_back(std::move(results[levels::kLastOutputs]));
    return std::move(results[levels::kOutput]);
  }

  void project(const Layer& layer, at::Tensor& output, at::Tensor& last_output) const {
    output = layer.quantized[1].defined()
                 ? layer.quantized[1](output)
                 : linear_map(output, layer.projection, {}, layer.kind->precision());
    last_output = last_step(layout_.directed(layer.reverse), layout_.swap(output),
                            zeros(output, {1, last_output.sym_size(1), layer.output_size()}));
  }

  /// Returns an LSTM's h_n. A sequence without steps returns the h_0 that it was given.
  OptionalTensor last_outputs(const at::Tensor& input) const {
    if (!layers_[0].kind->is_lstm) {
      return std::nullopt;
    }
    at::Tensor last = joined(last_outputs_, 0);
    // With one stage, h is an output. It still has the dtype of the rest of the state.
    if (last.scalar_type() != last_cells_[0].scalar_type()) {
      last = last.to(last_cells_[0].scalar_type());
    }
    const OptionalTensor& given = first_.last_output;
    const c10::SymInt steps = layout_.steps(input);
    // A second stage's h is its scan's cell, which already equals h_0 after no steps.
    const bool is_a_cell = layers_[0].kind->stages == 2 && !options_.rounds_cells;
    if (!is_given(given) || is_a_cell || layout_.is_ragged() || layout_.has_padding() ||
        steps.maybe_as_int().value_or(0) > 0) {
      return is_given(given) ? unless_empty(layout_, last, *given) : last;
    }
    // T is 0, or symbolic and so perhaps 0 when the graph runs.
    return last.where(at::full({}, steps, input.options().dtype(at::kLong)) > 0,
                      given->to(last.scalar_type()));
  }

  const SequenceLayout& layout_;
  Layers layers_;
  State first_;
  const LoopOptions& options_;
  Tensors last_cells_;
  Tensors last_outputs_;
  c10::SmallVector<OptionalTensor, 4> histories_;
};

/// Lists where a state's tensors are, whether or not they are given.
template <typename Owner>
auto parts_of(Owner& state) {
  c10::SmallVector<decltype(&state.cell), 6> parts{&state.cell, &state.last_output};
  for (auto& history : state.histories) {
    parts.push_back(&history);
  }
  return parts;
}

}  // namespace

bool Layer::take(std::string_view name, const at::Tensor& parameter) {
  if (name.starts_with("weight_ih") || name.starts_with("weight_hh")) {
    weights[name.starts_with("weight_ih") ? 0 : 1] = parameter;
  } else if (name.starts_with("weight_hr")) {
    projection = parameter;
  } else if (name.starts_with("bias_ih") || name.starts_with("bias_hh")) {
    biases.append(parameter.defined() ? 1 : 0, parameter);
  } else if (name == "coefficients") {
    // They belong to the weight that was taken last, which a float32 stand-in now replaces.
    const bool is_second = quantized[0].defined();
    at::Tensor& weight = is_second ? (projection.defined() ? projection : weights[1]) : weights[0];
    QuantizedLinear& linear = quantized[is_second ? 1 : 0] = {weight, parameter};
    weight = linear.checked_stand_in();
  } else {
    return false;
  }
  return true;
}

State State::map(const std::function<at::Tensor(const at::Tensor&)>& function) const {
  State mapped = *this;
  for (OptionalTensor* part : parts_of(mapped)) {
    *part = is_given(*part) ? function(**part) : *part;
  }
  return mapped;
}

State State::of_layers(std::size_t first, std::size_t count) const {
  State state = State{cell, last_output}.map(
      [&](const at::Tensor& all) { return all.narrow(0, first, count); });
  if (!histories.empty()) {
    state.histories.assign(histories.begin() + first, histories.begin() + first + count);
  }
  return state;
}

State join_states(c10::ArrayRef<State> states, int dim, at::Device device) {
  const auto join = [&](const auto& pick) -> OptionalTensor {
    const auto moved = [&](const State& state) { return std::invoke(pick, state)->to(device); };
    return is_given(std::invoke(pick, states[0]))
               ? OptionalTensor(at::cat(c10::fmap(states, moved), dim))
               : std::nullopt;
  };
  State all{join(&State::cell), join(&State::last_output)};
  for (std::size_t row = 0; dim == 1 && row < states[0].histories.size(); ++row) {
    all.histories.push_back(
        join([&](const State& state) -> auto& { return state.histories[row]; }));
  }
  for (const State& state : dim == 0 ? states : states.slice(0, 0)) {
    all.histories.append(state.histories);
  }
  return all;
}

Result run_layers(const Batch& batch, Layers layers, const State& state,
                  const LoopOptions& options) {
  std::int64_t gate_features = 0;
  for (const Layer& layer : layers) {
    gate_features += fixed_size(layer.weights[0], 0);
  }
  const Arrangement arranged(batch, gate_features);
  const State first =
      state.map([&](const at::Tensor& part) { return arranged.arrange_state(part); });
  Result result = Loop(arranged.layout(), layers, first, options).run(arranged.input());
  result.output = arranged.restore_output(result.output);
  const auto given = parts_of(state);
  for (std::size_t index = 0; OptionalTensor* part : parts_of(result.state)) {
    *part = is_given(*part) ? arranged.restore_state(**part, *given[index]) : *part;
    ++index;
  }
  return result;
}

}  // namespace torchqrnn::ops
