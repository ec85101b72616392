#include "ops/layers/stack.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/layers/stack_operator.h"
#include "ops/sequence/history.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {
namespace {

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
    // The sum of nothing gives h_0 a zero gradient, so DistributedDataParallel does not wait for
    // it.
    state.cell =
        *state.cell + state.last_output->narrow(2, 0, 0).sum().to(state.cell->scalar_type());
  }
  for (std::size_t row = 0; row < state.histories.size(); ++row) {
    if (OptionalTensor& saved = state.histories[row]; is_given(saved) && layers[row].window > 1) {
      saved = saved->to(layers[row].weights[0].device(),
                        row < directions ? input.scalar_type() : product_type(input));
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

/// Never a view, which would keep a layer's whole input.
at::Tensor joined_history(const State& state, at::ScalarType dtype) {
  const auto none = [&](std::size_t rows) {
    return state.cell->new_empty_symint(
        {static_cast<std::int64_t>(rows), state.cell->sym_size(1), 0}, dtype);
  };
  if (std::ranges::none_of(state.histories, is_given)) {
    return none(state.histories.size());
  }
  c10::SmallVector<at::Tensor, 4> rows;
  for (const OptionalTensor& history : state.histories) {
    rows.push_back(is_given(history) ? as_history_row(*history).to(state.cell->device(), dtype)
                                     : none(1));
  }
  return rows.size() == 1 ? rows[0].clone(at::MemoryFormat::Contiguous) : join_histories(rows);
}

/// Whether the last cells are returned in half precision. Rounding them at every call would stall a
/// slowly changing cell, so only a half-precision module does it, and only if its caller's state is
/// no more precise.
bool returns_half_cells(const at::Tensor& input, const Layer& first, const StackState& given,
                        StateForm form) {
  const bool is_qrnn_state = form == StateForm::WithHistory && !first.kind->is_lstm;
  return !is_qrnn_state && c10::elementSize(state_type(input, given.cell)) == 2 &&
         c10::elementSize(state_type(input, given.last_output)) == 2;
}

at::Tensor own_copy(const at::Tensor& view) {
  return view.clone(at::MemoryFormat::Contiguous);
}

/// Runs it as a batch of one.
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
  const auto mapped = [](const StackState& own, const auto& function) {
    return StackState{own.map(function),
                      is_given(own.history) ? function(*own.history) : own.history};
  };
  const StackResult result =
      stack(batch, layers, mapped(state, [](const at::Tensor& part) { return part.unsqueeze(1); }),
            form, options);
  return {result.output.squeeze(1),
          mapped(result.state, [](const at::Tensor& part) { return own_copy(part.squeeze(1)); })};
}

}  // namespace

StackResult stack(const Batch& batch, Layers layers, const StackState& state, StateForm form,
                  LoopOptions options) {
  Interceptor* const interceptor = Interceptor::current();
  check_layers(batch, layers, options, interceptor != nullptr && interceptor->begin());
  if (!batch.packing && batch.data.dim() == 2) {
    return unbatched_stack(batch, layers, state, form, options);
  }
  check_stack_state(batch.data, batch.sequences(), layers, state, form);
  const State first = loops_state(batch.data, layers, state, form, options.directions());
  const bool rounds_cells = returns_half_cells(batch.data, layers[0], state, form);
  options.rounds_cells = rounds_cells && interceptor == nullptr;
  auto [output, last] = interceptor != nullptr ? interceptor->run(batch, layers, first, options)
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
  return {
      std::move(output),
      {{last.cell, last.last_output, State{.histories = last.histories}.map(own_copy).histories}}};
}

void check_can_keep_history(const at::Tensor& input) {
  TORCH_CHECK(!is_capturing(input),
              "A CUDA graph cannot keep the history of save_prev_x between its replays. Pass a "
              "QRNNState, as stream() does.");
  TORCH_CHECK(torch::autograd::get_current_graph_task_id() < 0,
              "Activation checkpointing runs this layer again, but save_prev_x has replaced the "
              "history that it first saw. Pass a QRNNState, as stream() does.");
}

Interceptor*& Interceptor::current() {
  thread_local Interceptor* interceptor = nullptr;
  return interceptor;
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

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_run_stack", TORCH_FN(stack_operator));
}

}  // namespace torchqrnn::ops
