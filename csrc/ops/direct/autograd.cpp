// The node. It holds tensors and plain numbers only, so that hooks on saved tensors, checkpointing
// and compiled autograd all work.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/modes.h"
#include "ops/common/replay.h"
#include "ops/direct/backend.h"
#include "ops/direct/loop.h"

namespace torchqrnn::ops::direct {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Calls `visit` with each tensor in the order of `Slots`.
template <typename AnyRun, typename AnyLayers, typename Visit>
void visit_slots(AnyRun& run, AnyLayers& layers, const Visit& visit) {
  visit(run.input);
  visit(run.first_cells);
  for (std::size_t row = 0; row < layers.size(); ++row) {
    visit(layers[row].weight);
    visit(layers[row].bias);
    visit(run.histories[row]);
  }
}

variable_list slots_of(const Run& run) {
  variable_list slots;
  slots.reserve(Slots::count(run.layers.size()));
  visit_slots(run, run.layers, [&](const OptionalTensor& tensor) { slots.push_back(tensor.value_or(at::Tensor())); });
  return slots;
}

/// A run and its records, with its own copy of the layers.
struct Tape {
  Run run;
  std::vector<Layer> layers;
  std::vector<Record> records;

  void set_slots(at::TensorList slots) {
    const at::Tensor* next = slots.begin();
    visit_slots(run, layers, [&](auto& tensor) { tensor = *next++; });
  }

  void save(AutogradContext* context, variable_list saved) {
    // A hook would move an input twice if it were kept as it came.
    at::Tensor& first_input = records[0].kept.input;
    first_input = first_input.is_same(run.input) ? at::Tensor() : first_input;
    visit_kept([&](const at::Tensor& tensor) { saved.push_back(tensor); });
    run.layout.append_to(saved);
    context->save_for_backward(std::move(saved));

    std::vector<double> numbers{static_cast<double>(layers.size()), static_cast<double>(run.directions)};
    visit_numbers([&](auto number) { numbers.push_back(static_cast<double>(number)); });
    context->saved_data["numbers"] = std::move(numbers);
  }

  void load(AutogradContext* context) {
    const std::vector<double> numbers = context->saved_data["numbers"].toDoubleVector();
    layers.resize(static_cast<std::size_t>(numbers[0]));
    run.layers = layers;
    run.directions = static_cast<std::size_t>(numbers[1]);
    run.histories.resize(layers.size());
    const variable_list saved = context->get_saved_variables();
    set_slots(saved);
    run.layout = SequenceLayout::from_end_of(saved, false, false);
    for (std::size_t row = 0; row < layers.size(); row += run.directions) {
      records.push_back({level_of(run, row, at::kFloat)});
    }
    const double* number = &numbers[2];
    visit_numbers([&]<typename Number>(Number& field) { field = static_cast<Number>(*number++); });
    for (Layer& layer : layers) {
      layer.pooling.rule = rule_numbered(layer.pooling.rule.number);
    }
    const at::Tensor* tensor = &saved[Slots::count(layers.size())];
    visit_kept([&](at::Tensor& kept) { kept = *tensor++; });
    at::Tensor& first_input = records[0].kept.input;
    first_input = first_input.defined() ? first_input : run.input;
  }

 private:
  template <typename Visit>
  void visit_kept(const Visit& visit) {
    for (Record& record : records) {
      visit(record.kept.input);
      visit(record.dropout_mask);
      for (std::size_t direction = 0; direction < run.directions; ++direction) {
        visit(record.level.masks[direction]);
        visit(record.kept.gates[direction]);
        visit(record.kept.checkpoints[direction]);
      }
    }
  }

  template <typename Visit>
  void visit_numbers(const Visit& visit) {
    const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
    visit_all(run.dropout, run.returns_inputs, run.layout.batch_first);
    for (Layer& layer : layers) {
      Pooling& pooling = layer.pooling;
      visit_all(layer.window, layer.reverse, layer.precision, pooling.rule.number, pooling.zoneout, pooling.training, pooling.lstm_sign);
    }
    for (Record& record : records) {
      Level& level = record.level;
      visit_all(level.dtype, level.tf32, level.path, level.layout.batch_first);
    }
  }
};

struct StackFunction : torch::autograd::Function<StackFunction> {
  /// `given` are the run's tensors that are not missing.
  static variable_list forward(AutogradContext* context, at::TensorList /*given*/, const Run& run) {
    Tape tape{run, run.layers.vec(), {}};
    variable_list results = forward_levels(run, product_type(run.input), &tape.records);
    tape.save(context, slots_of(run));
    context->set_materialize_grads(false);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Tape tape;
    tape.load(context);
    const variable_list slots = slots_of(tape.run);
    std::vector<bool> wanted(slots.size());
    for (std::size_t slot = 0, edge = 0; slot < slots.size(); ++slot) {
      wanted[slot] = slots[slot].defined() && context->needs_input_grad(edge++);
    }
    const bool is_direct = !at::GradMode::is_enabled() && is_unobserved() && std::ranges::all_of(grads, is_plain);
    const variable_list all = is_direct ? backward_levels(tape.run, std::move(tape.records), grads, wanted)
                                        : replayed_grads(slots, grads, [&](const variable_list& aliases) {
                                            tape.set_slots(aliases);
                                            return replay_levels(tape.run, tape.records);
                                          });
    variable_list results;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      if (slots[slot].defined()) {
        results.push_back(wanted[slot] ? all[slot] : at::Tensor());
      }
    }
    results.emplace_back();
    return results;
  }
};

/// What does not fit is left to the operators, which say what is wrong with it.
bool fits_input(const at::Tensor& parameter, const at::Tensor& input) {
  return parameter.device() == input.device() && product_type(parameter) == product_type(input) && parameter.numel() > 0;
}

bool share_a_level(const Layer& first, const Layer& other) {
  return first.weight.sizes() == other.weight.sizes() && first.window == other.window &&
         is_given(first.bias) == is_given(other.bias) && first.pooling.rule.number == other.pooling.rule.number &&
         first.pooling.zoneout == other.pooling.zoneout && first.pooling.training == other.pooling.training;
}

}  // namespace

bool can_run(const Run& run) {
  if (!is_unobserved() || !std::ranges::all_of(slots_of(run), is_plain) || backend_of(run.input) == nullptr || run.input.numel() == 0) {
    return false;
  }
  variable_list tables;
  run.layout.append_to(tables);
  for (std::size_t row = 0; row < run.layers.size(); ++row) {
    const Layer& layer = run.layers[row];
    if (is_given(layer.condition) || !fits_input(layer.weight, run.input) || (is_given(layer.bias) && !fits_input(*layer.bias, run.input)) ||
        !share_a_level(run.layers[row - row % run.directions], layer)) {
      return false;
    }
  }
  return std::ranges::all_of(tables, is_plain);
}

Results run(const Run& run) {
  run.layout.check(run.input);
  variable_list given;
  if (at::GradMode::is_enabled()) {
    given = slots_of(run);
    std::erase_if(given, [](const at::Tensor& tensor) { return !tensor.defined(); });
  }
  variable_list results = std::ranges::any_of(given, [](const at::Tensor& tensor) { return tensor.requires_grad(); })
                              ? StackFunction::apply(at::TensorList(given), run)
                              : forward_levels(run, product_type(run.input), nullptr);
  return {{std::move(results[kOutput]), std::move(results[kLastCells]), std::move(results[kLastOutputs])},
          Tensors(results.begin() + kLaterInputs, results.end())};
}

}  // namespace torchqrnn::ops::direct
