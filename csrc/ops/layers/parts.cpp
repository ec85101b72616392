#include "ops/layers/parts.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>

#include "ops/sequence/history.h"

namespace torchqrnn::ops {
namespace {

/// `pick` takes a tensor out of a state. Either all states have it, or none.
template <typename Pick>
OptionalTensor join_each(c10::ArrayRef<StackState> states, const Pick& pick, int dim,
                         std::optional<at::Device> device = {}) {
  if (!is_given(std::invoke(pick, states[0]))) {
    return std::nullopt;
  }
  return at::cat(c10::fmap(states,
                           [&](const StackState& state) {
                             const at::Tensor& part = *std::invoke(pick, state);
                             return part.to(device.value_or(part.device()));
                           }),
                 dim);
}

}  // namespace

StackState state_of_rows(const StackState& state, Layers layers, std::size_t first,
                         std::size_t count) {
  const auto rows = [&](const OptionalTensor& all) -> OptionalTensor {
    if (!is_given(all)) {
      return std::nullopt;
    }
    return (all->dim() == 2 ? all->unsqueeze(0) : *all)
        .narrow(0, static_cast<std::int64_t>(first), static_cast<std::int64_t>(count));
  };
  StackState own{rows(state.cell), rows(state.last_output)};
  for (std::size_t row = first; row < first + count; ++row) {
    const Layer& layer = layers[row];
    OptionalTensor& history = own.saved_inputs.emplace_back();
    if (layer.window > 1 && !state.saved_inputs.empty()) {
      history = state.saved_inputs[row];
    } else if (layer.window > 1 && is_given(state.history)) {
      history = layer_history(*state.history, static_cast<std::int64_t>(row), layer.window,
                              layer.input_size());
    }
  }
  return own;
}

Part run_part(const Batch& batch, Layers layers, const StackState& state, StackOptions options) {
  options.form = options.is_lstm() ? StateForm::Lstm : StateForm::Cells;
  options.is_part = true;
  const std::vector<at::Tensor> results = run_stack(batch, layers, state, options);
  auto next = results.begin();
  Part part{*next++, {}};
  if (options.is_lstm()) {
    part.state.last_output = *next++;
  }
  part.state.cell = *next++;
  for (const Layer& layer : layers) {
    part.state.saved_inputs.push_back(layer.window > 1 ? OptionalTensor(*next++) : std::nullopt);
  }
  return part;
}

StackState map_state(StackState state,
                     const std::function<at::Tensor(const at::Tensor&)>& function) {
  const auto apply = [&](OptionalTensor& part) {
    if (is_given(part)) {
      part = function(*part);
    }
  };
  apply(state.cell);
  apply(state.last_output);
  std::ranges::for_each(state.saved_inputs, apply);
  return state;
}

StackState join_sequences(c10::ArrayRef<StackState> states) {
  StackState all{join_each(states, &StackState::cell, 1),
                 join_each(states, &StackState::last_output, 1)};
  for (std::size_t row = 0; row < states[0].saved_inputs.size(); ++row) {
    all.saved_inputs.push_back(join_each(
        states, [&](const StackState& state) -> auto& { return state.saved_inputs[row]; }, 1));
  }
  return all;
}

std::vector<at::Tensor> as_results(const at::Tensor& input, const at::Tensor& output,
                                   c10::ArrayRef<StackState> states, const StackState& given,
                                   const StackOptions& options) {
  std::vector<at::Tensor> results{output};
  if (options.is_lstm()) {
    results.push_back(join_each(states, &StackState::last_output, 0, output.device()).value());
  }
  const at::Tensor cells = join_each(states, &StackState::cell, 0, output.device()).value();
  results.push_back(options.form == StateForm::Stream ? cells : cells.to(product_type(input)));

  std::vector<at::Tensor> rows;
  for (const StackState& state : states) {
    for (const OptionalTensor& history : state.saved_inputs) {
      if (options.returns_history()) {
        rows.push_back(
            history ? as_history_row(*history).to(output.device())
                    : output.new_empty_symint({1, cells.sym_size(1), 0}, at::dtype(input.dtype())));
      } else if (history && !given.saved_inputs.empty()) {
        results.push_back(*history);
      }
    }
  }
  if (options.returns_history()) {
    results.push_back(join_histories(rows));
  }
  return results;
}

}  // namespace torchqrnn::ops
