#include "ops/layers/stack.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/full.h>

#include "ops/common/modes.h"
#include "ops/direct/direct.h"
#include "ops/layers/interceptor.h"
#include "ops/layers/stack_checks.h"
#include "ops/sequence/history.h"
#include "ops/sequence/lengths.h"
#include "ops/sequence/scan_log.h"
#include "ops/sequence/steps.h"

namespace torchqrnn::ops {
namespace {

using direct::Tensors;

/// Never a view, so that detach_() works on it.
at::Tensor joined(const Tensors& parts, int dim) {
  return parts.size() == 1 ? parts[0] : at::cat(at::TensorList(parts), dim);
}

/// One checked call.
class StackRun {
 public:
  StackRun(const Arrangement& arranged, Layers layers, const StackState& state,
           const StackOptions& options)
      : arranged_(arranged),
        layers_(layers),
        state_(state),
        options_(options),
        layout_(arranged.layout()),
        first_cells_(arranged.arrange_state(first_cells()).value_or(at::Tensor())),
        first_outputs_(arranged.arrange_state(first_outputs()).value_or(at::Tensor())) {}

  std::vector<at::Tensor> results() {
    const at::Tensor input = arranged_.input();
    for (std::size_t row = 0; row < layers_.size(); ++row) {
      given_histories_.push_back(given_history(row, input));
      first_histories_.push_back(
          arranged_.arrange_state(given_histories_.back()).value_or(at::Tensor()));
    }
    const OptionalTensor output = run_at_once(input);
    std::vector<at::Tensor> results{
        arranged_.restore_output(output ? *output : run_one_by_one(input))};
    if (options_.is_lstm()) {
      results.push_back(last_outputs(input));
    }
    const at::Tensor cells = arranged_.restore_state(joined(last_cells_, 0), given_cells());
    const at::ScalarType dtype = last_outputs_.back().scalar_type();
    results.push_back(rounds_cells() && cells.scalar_type() != dtype ? cells.to(dtype) : cells);
    if (options_.returns_history()) {
      results.push_back(joined_history(input));
    } else {
      results.insert(results.end(), histories_.begin(), histories_.end());
    }
    return results;
  }

 private:
  double dropout() const { return options_.training ? options_.dropout : 0; }
  bool rounds_cells() const { return options_.form != StateForm::Stream && !options_.is_part; }
  bool returns_inputs() const { return options_.returns_history() || !state_.saved_inputs.empty(); }

  /// All layers under one autograd node, if nothing comes between them but dropout.
  OptionalTensor run_at_once(const at::Tensor& input) {
    const std::size_t directions = options_.directions();
    const bool has_window =
        std::ranges::any_of(layers_, [](const Layer& layer) { return layer.window > 1; });
    const bool projects = std::ranges::any_of(layers_, is_given, &Layer::projection);
    const direct::Run run{.layout = layout_,
                          .input = input,
                          .layers = layers_,
                          .directions = directions,
                          .first_cells = first_cells_,
                          .first_outputs = first_outputs_,
                          .histories = first_histories_,
                          .dropout = dropout(),
                          .returns_inputs = returns_inputs() && has_window,
                          .rounds_cells = rounds_cells(),
                          .relay = options_.relay};
    if (options_.dense || projects || !direct::can_run(run)) {
      return std::nullopt;
    }
    auto [last, later_inputs] = direct::run(run);
    last_cells_.push_back(std::move(last.last_cell));
    last_outputs_.push_back(std::move(last.last_output));
    for (std::size_t row = 0; run.returns_inputs && row < layers_.size(); ++row) {
      keep_latest_inputs(row, row < directions ? input : later_inputs[row / directions - 1]);
    }
    return options_.feeds_more && dropout() > 0 ? at::dropout(last.output, dropout(), true)
                                                : last.output;
  }

  at::Tensor run_one_by_one(at::Tensor features) {
    const std::size_t directions = options_.directions();
    for (std::size_t first = 0; first < layers_.size(); first += directions) {
      Tensors outputs;
      for (std::size_t row = first; row < first + directions; ++row) {
        outputs.push_back(run_row(row, features));
        keep_latest_inputs(row, features);
      }
      at::Tensor output = joined(outputs, 2);
      if (first + directions == layers_.size() && !options_.feeds_more) {
        return output;
      }
      if (dropout() > 0) {
        output = at::dropout(output, dropout(), true);
      }
      features = options_.dense ? at::cat({features, output}, 2) : output;
    }
    return features;
  }

  at::Tensor run_row(std::size_t row, const at::Tensor& input) {
    const Layer& layer = layers_[row];
    const SequenceLayout layout = layout_.directed(layer.reverse);
    const auto own = [&](const at::Tensor& state) {
      return state.defined() && layers_.size() > 1
                 ? state.narrow(0, static_cast<std::int64_t>(row), 1)
                 : state;
    };
    const at::Tensor& history = first_histories_[row];
    const direct::Run alone{.layout = layout_,
                            .input = input,
                            .layers = layer,
                            .first_cells = own(first_cells_),
                            .first_outputs = own(first_outputs_),
                            .histories = {history},
                            .relay = options_.relay};
    const bool is_direct = direct::can_run(alone);
    TORCH_CHECK(is_direct || options_.relay == nullptr,
                "SequenceParallel needs an eager call on plain tensors of one device and dtype");
    Pooled pooled = is_direct ? direct::run(alone).last
                              : run_layer(layout, input, layer,
                                          {if_defined(alone.first_cells), if_defined(history),
                                           if_defined(alone.first_outputs)});
    project(layout, layer, pooled);
    last_cells_.push_back(std::move(pooled.last_cell));
    last_outputs_.push_back(std::move(pooled.last_output));
    return std::move(pooled.output);
  }

  void keep_latest_inputs(std::size_t row, const at::Tensor& input) {
    const Layer& layer = layers_[row];
    if (layer.window == 1 || !returns_inputs()) {
      return;
    }
    const at::Tensor latest =
        arranged_.restore_state(latest_inputs(layout_.directed(layer.reverse), input,
                                              if_defined(first_histories_[row]), layer.window),
                                given_histories_[row]);
    // A copy, since a view would keep the layer's whole input. Joining them makes one later.
    histories_.push_back(options_.returns_history() ? as_history_row(latest)
                                                    : latest.clone(at::MemoryFormat::Contiguous));
  }

  OptionalTensor given_cells() const {
    const OptionalTensor& cell = state_.cell;
    return is_given(cell) && cell->dim() == 2 ? cell->unsqueeze(0) : cell;
  }

  OptionalTensor first_outputs() const {
    return layers_[0].has_two_stages() ? state_.last_output : std::nullopt;
  }

  OptionalTensor first_cells() const {
    if (!options_.is_lstm() || layers_[0].has_two_stages() || !needs_grad({state_.last_output})) {
      return given_cells();
    }
    // The sum of nothing gives h_0 a zero gradient, so DistributedDataParallel does not wait for
    // it.
    return *state_.cell + state_.last_output->narrow(2, 0, 0).sum().to(state_.cell->scalar_type());
  }

  OptionalTensor given_history(std::size_t row, const at::Tensor& input) const {
    const std::int64_t width = layers_[row].window;
    if (width > 1 && !state_.saved_inputs.empty() && is_given(state_.saved_inputs[row])) {
      return state_.saved_inputs[row]->to(
          input.device(), row < options_.directions() ? input.scalar_type() : product_type(input));
    }
    if (width > 1 && is_given(state_.history)) {
      return layer_history(*state_.history, static_cast<std::int64_t>(row), width,
                           layers_[row].input_size());
    }
    return std::nullopt;
  }

  /// A sequence without steps returns the ones that it was given.
  at::Tensor last_outputs(const at::Tensor& input) const {
    const OptionalTensor& given = state_.last_output;
    at::Tensor last = arranged_.restore_state(joined(last_outputs_, 0), given);
    if (!is_given(given)) {
      return last;
    }
    const c10::SymInt steps = layout_.steps(input);
    if (layout_.is_ragged() || layout_.has_padding() || steps.maybe_as_int().value_or(0) > 0) {
      return unless_empty(layout_, last, *given);
    }
    return last.where(at::full({}, steps, input.options().dtype(at::kLong)) > 0,
                      given->to(last.scalar_type()));
  }

  at::Tensor joined_history(const at::Tensor& input) const {
    const auto no_history = [&](std::int64_t rows) {
      return input.new_empty_symint({rows, arranged_.sequences(), 0});
    };
    if (histories_.empty()) {
      return no_history(std::ssize(layers_));
    }
    Tensors rows;
    const at::Tensor* next = histories_.begin();
    for (const Layer& layer : layers_) {
      rows.push_back(layer.window > 1 ? *next++ : no_history(1));
    }
    return rows.size() == 1 ? rows[0].clone(at::MemoryFormat::Contiguous) : join_histories(rows);
  }

  const Arrangement& arranged_;
  Layers layers_;
  const StackState& state_;
  const StackOptions& options_;
  const SequenceLayout& layout_;
  at::Tensor first_cells_;
  at::Tensor first_outputs_;
  c10::SmallVector<OptionalTensor, 4> given_histories_;
  Tensors first_histories_;  ///< Those, arranged.
  Tensors last_cells_;
  Tensors last_outputs_;
  Tensors histories_;  ///< Of the layers with a window above 1.
};

/// Runs it as a batch of one.
std::vector<at::Tensor> unbatched_stack(const Batch& single, Layers layers, StackState state,
                                        const StackOptions& options) {
  check_stack_state(single.data, std::nullopt, layers, state, options);
  Batch batch{.data = single.data.unsqueeze(1), .lengths_are_checked = single.lengths_are_checked};
  if (is_given(single.lengths)) {
    batch.lengths = single.lengths->dim() == 0 ? single.lengths->unsqueeze(0) : *single.lengths;
  }
  if (is_given(single.resets)) {
    batch.resets = checked_resets(*single.resets, single.data).unsqueeze(1);
  }
  for (OptionalTensor* part : {&state.cell, &state.last_output, &state.history}) {
    if (is_given(*part)) {
      *part = (*part)->unsqueeze(1);
    }
  }
  std::vector<at::Tensor> results = stack(batch, layers, state, options);
  results[0] = results[0].squeeze(1);
  for (std::size_t part = 1; part < results.size(); ++part) {
    results[part] = results[part].squeeze(1).clone();
  }
  return results;
}

}  // namespace

std::vector<at::Tensor> stack(const Batch& batch, Layers layers, const StackState& state,
                              const StackOptions& options) {
  Interceptor* const interceptor = Interceptor::current();
  check_layers(batch, layers, options, interceptor != nullptr && interceptor->spans_devices());
  if (batch.packing) {
    ScanLog::note_packed(batch.packing->batch_sizes);
  } else if (batch.data.dim() == 2) {
    return unbatched_stack(batch, layers, state, options);
  } else {
    ScanLog::note({.resets = batch.resets, .batch_first = batch.batch_first}, batch.data);
  }
  return interceptor != nullptr ? interceptor->run(batch, layers, state, options)
                                : run_stack(batch, layers, state, options);
}

std::vector<at::Tensor> run_stack(const Batch& batch, Layers layers, const StackState& state,
                                  const StackOptions& options) {
  c10::SymInt gate_features = 0;
  for (const Layer& layer : layers) {
    gate_features += layer.weight.sym_size(0);
  }
  const Arrangement arranged(batch, gate_features);
  if (!options.is_part) {
    check_stack_state(batch.data, arranged.sequences(), layers, state, options);
  }
  return StackRun(arranged, layers, state, options).results();
}

Interceptor*& Interceptor::slot() {
  thread_local Interceptor* interceptor = nullptr;
  return interceptor;
}

}  // namespace torchqrnn::ops
