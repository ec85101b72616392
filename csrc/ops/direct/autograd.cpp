// The node. It holds tensors and plain numbers only, so that hooks on saved tensors, checkpointing
// and compiled autograd all work.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/modes.h"
#include "ops/common/replay.h"
#include "ops/direct/loop.h"
#include "ops/direct/operands.h"

namespace torchqrnn::ops::direct {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

variable_list list_slots(const Run& run) {
  variable_list slots{run.input, run.first_cells, run.first_outputs};
  slots.reserve(Slots::count(run.layers.size()));
  for (std::size_t row = 0; row < run.layers.size(); ++row) {
    const Layer& layer = run.layers[row];
    slots.insert(slots.end(), {layer.weight, layer.bias.value_or(at::Tensor()), run.histories[row],
                               layer.cell_weight.value_or(at::Tensor())});
  }
  return slots;
}

template <typename Visit>
void visit_numbers(Tape& tape, const Visit& visit) {
  const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
  visit_all(tape.dropout, tape.returns_inputs, tape.input_type);
  for (Level& level : tape.levels) {
    Pooling& pooling = level.pooling;
    visit_all(pooling.rule.number, pooling.zoneout, pooling.training, pooling.lstm_sign,
              level.layout.batch_first, level.precision, level.directions, level.reverse[0],
              level.reverse[1], level.window, level.features, level.gate_rows, level.dtype,
              level.weight_grad_type, level.tf32, level.path, level.padded_features,
              level.padded_gate_rows, level.padded_cells, level.group_size, level.stage_count);
    for (Stage& stage : level.stages) {
      visit_all(stage.units, stage.first_gate);
    }
  }
}

template <typename Visit>
void visit_tensors(Tape& tape, const Visit& visit) {
  const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
  visit_all(tape.first_cells, tape.first_outputs);
  for (Level& level : tape.levels) {
    visit_all(level.input, level.dropout_mask);
    for (int i = 0; i < level.directions; ++i) {
      visit_all(level.weights[i], level.biases[i], level.histories[i], level.gates[i]);
      for (int stage = 0; stage < level.stage_count; ++stage) {
        visit_all(level.stages[stage].masks[i], level.stages[stage].checkpoints[i]);
      }
      if (level.has_two_stages()) {
        visit_all(level.cells[i].steps, level.cells[i].first, level.cells[i].weight);
      }
    }
  }
}

void save(Tape& tape, AutogradContext* context) {
  variable_list tensors;
  visit_tensors(tape, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  tape.levels[0].layout.append_to(tensors);
  context->save_for_backward(std::move(tensors));
  std::vector<double> numbers{static_cast<double>(tape.levels.size())};
  visit_numbers(tape, [&](auto number) { numbers.push_back(static_cast<double>(number)); });
  context->saved_data["numbers"] = std::move(numbers);
}

Tape load(AutogradContext* context) {
  const variable_list tensors = context->get_saved_variables();
  const std::vector<double> numbers = context->saved_data["numbers"].toDoubleVector();
  Tape tape;
  if (const auto relay = context->saved_data.find("relay"); relay != context->saved_data.end()) {
    tape.relay = dynamic_cast<const Relay*>(relay->second.toCapsule().get());
  }
  tape.levels.resize(static_cast<std::size_t>(numbers[0]),
                     {SequenceLayout::from_end_of(tensors, false, false)});
  const double* number = &numbers[1];
  visit_numbers(tape,
                [&]<typename Number>(Number& field) { field = static_cast<Number>(*number++); });
  const at::Tensor* tensor = tensors.data();
  visit_tensors(tape, [&](at::Tensor& field) { field = aligned_again(*tensor++); });
  for (Level& level : tape.levels) {
    level.pooling.rule = rule_numbered(level.pooling.rule.number);
  }
  return tape;
}

/// The tape holds copies where the caller's tensors did not fit, so the node's own edges are what
/// ties a replay to the graph.
variable_list replayed(const Tape& tape, const std::vector<std::int64_t>& edge_slots,
                       const std::vector<bool>& wanted, const variable_list& grads) {
  variable_list slots = slots_of(tape);
  for (std::size_t edge = 0; edge < edge_slots.size(); ++edge) {
    at::Tensor& slot = slots[edge_slots[edge]];
    if (at::GradMode::is_enabled()) {
      torch::autograd::impl::set_gradient_edge(
          slot, torch::autograd::get_current_node()->next_edge(edge));
    } else {
      slot.set_requires_grad(wanted[edge_slots[edge]]);
    }
  }
  return replayed_grads(slots, grads,
                        [&](const variable_list& aliases) { return replay_levels(tape, aliases); });
}

struct StackFunction : torch::autograd::Function<StackFunction> {
  /// `sources` are the run's tensors that require a gradient, and `edge_slots` their slots.
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/, const Run& run,
                               at::IntArrayRef edge_slots) {
    Tape tape;
    variable_list results = forward_levels(run, &tape);
    save(tape, context);
    context->saved_data["edge_slots"] = edge_slots;
    if (run.relay != nullptr) {
      context->saved_data["relay"] =
          at::IValue::make_capsule(c10::intrusive_ptr<Relay>::reclaim_copy(run.relay));
    }
    context->set_materialize_grads(false);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tape tape = load(context);
    const std::vector<std::int64_t> edge_slots = context->saved_data["edge_slots"].toIntVector();
    std::vector<bool> wanted(Slots::count(tape.layers()));
    for (std::size_t edge = 0; edge < edge_slots.size(); ++edge) {
      wanted[edge_slots[edge]] = context->needs_input_grad(edge);
    }
    const bool is_direct =
        !at::GradMode::is_enabled() && is_unobserved() && std::ranges::all_of(grads, is_plain);
    TORCH_CHECK(is_direct || tape.relay == nullptr,
                "SequenceParallel has only a plain backward: no create_graph, mode or transform");
    variable_list all = is_direct ? backward_levels(tape, grads, wanted)
                                  : replayed(tape, edge_slots, wanted, grads);
    variable_list results(edge_slots.size() + 2);
    for (std::size_t edge = 0; edge < edge_slots.size(); ++edge) {
      results[edge] = std::move(all[edge_slots[edge]]);
    }
    return results;
  }
};

/// What does not fit is left to the operators, which say what is wrong with it.
bool fits_input(const at::Tensor& parameter, const at::Tensor& input) {
  return parameter.device() == input.device() && product_type(parameter) == product_type(input) &&
         parameter.numel() > 0;
}

bool share_a_level(const Layer& first, const Layer& other) {
  return first.weight.sizes() == other.weight.sizes() && first.window == other.window &&
         is_given(first.bias) == is_given(other.bias) &&
         first.pooling.rule.number == other.pooling.rule.number &&
         first.pooling.zoneout == other.pooling.zoneout &&
         first.pooling.training == other.pooling.training;
}

}  // namespace

bool can_run(const Run& run) {
  if (!is_unobserved() || !std::ranges::all_of(list_slots(run), is_plain) ||
      backend_of(run.input) == nullptr || run.input.numel() == 0) {
    return false;
  }
  variable_list tables;
  run.layout.append_to(tables);
  for (std::size_t row = 0; row < run.layers.size(); ++row) {
    const Layer& layer = run.layers[row];
    if (is_given(layer.condition) || layer.quantized != nullptr ||
        !fits_input(layer.weight, run.input) ||
        (is_given(layer.bias) && !fits_input(*layer.bias, run.input)) ||
        (layer.has_two_stages() && !fits_input(*layer.cell_weight, run.input)) ||
        !share_a_level(run.layers[row - row % run.directions], layer)) {
      return false;
    }
  }
  return std::ranges::all_of(tables, is_plain);
}

Results run(const Run& run) {
  run.layout.check(run.input);
  variable_list sources;
  at::DimVector edge_slots;
  if (at::GradMode::is_enabled()) {
    const variable_list slots = list_slots(run);
    for (std::int64_t slot = 0; slot < std::ssize(slots); ++slot) {
      if (slots[slot].defined() && slots[slot].requires_grad()) {
        sources.push_back(slots[slot]);
        edge_slots.push_back(slot);
      }
    }
  }
  variable_list results = sources.empty() ? forward_levels(run, nullptr)
                                          : StackFunction::apply(at::TensorList(sources), run,
                                                                 at::IntArrayRef(edge_slots));
  return {{std::move(results[kOutput]), std::move(results[kLastCells]),
           std::move(results[kLastOutputs])},
          Tensors(results.begin() + kLaterInputs, results.end())};
}

}  // namespace torchqrnn::ops::direct
