// The pair below autograd, on every device: it plans the levels, and runs each on its path. On the
// meta device it only allocates the results.
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

struct BelowAutograd {
  explicit BelowAutograd(const at::Tensor& input) : device(input.device()) {}

  c10::DeviceGuard device;
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset};
};

at::Tensor materialized(const at::Tensor& tensor) {
  if (!is_lazy(tensor)) {
    return tensor;
  }
  return tensor.is_neg() ? tensor.resolve_neg()
                         : at::zeros_symint(tensor.sym_sizes(), tensor.options());
}

/// The dispatcher resolves other lazy arguments, but does not look into optional lists.
bool has_lazy_sources(const Call& call) {
  return std::ranges::any_of(
      std::array{call.cells, call.histories, call.weights, call.biases},
      [](at::TensorList list) { return std::ranges::any_of(list, is_lazy); });
}

/// These three allocate on the input's device, and work on the meta device's symbolic sizes too.
at::Tensor empty(const Call& call, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return call.input.is_meta() ? call.input.new_empty_symint(shape, at::dtype(dtype))
                              : allocate(C10_AS_INTARRAYREF_SLOW(shape), call.input, dtype);
}

at::Tensor empty_steps(const Call& call, std::int64_t features, at::ScalarType dtype) {
  return empty(call, {call.input.sym_size(0), call.input.sym_size(1), features}, dtype);
}

at::Tensor empty_states(const Call& call, std::int64_t units, at::ScalarType dtype) {
  return empty(call, {std::ssize(call.reversed), call.layout.sequences(call.input), units}, dtype);
}

void attach_relay(States& states) {
  states.relay = CurrentRelay::get();
  if (states.relay != nullptr) {
    states.entering = states.entering.defined() ? states.entering.clone()
                                                : states.leaving.new_zeros(states.leaving.sizes());
  }
}

StageStates forward_states(const Call& call, const Level& level) {
  StageStates states;
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    const at::Tensor first = dense_as(entry(call.cells, stage), level.cell_type());
    states[stage] = {first, empty_states(call, level.units[stage], level.cell_type()),
                     empty_states(call, level.units[stage], call.dtype), first};
    attach_relay(states[stage]);
  }
  if (call.rounds_cells && level.cell_type() != call.dtype) {
    states[0].rounded_cells = empty_states(call, level.units[0], call.dtype);
  }
  return states;
}

/// A compiled graph may have planned the fused kernel and now run without it, as when TF32 was
/// switched off since. It then saves no matrix of gates, and backward may find the switch either
/// way.
bool has_lost_fused_path(const Level& level) {
  return level.training && !level.saves_gate_matrix && level.path == Path::Portable;
}

at::Tensor run_level(const Forward& pass) {
  if (!has_lost_fused_path(pass.level)) {
    return pass.run();
  }
  // The fused kernel saves what its backward would need, and the portable path gives the output.
  Activations unsaved = pass.activations;
  Level variant = pass.level;
  if (variant.fits_fused) {
    variant.path = Path::Fused;
    Forward{{variant, pass.operands, pass.states}, pass.activations}.run();
  }
  variant.path = Path::Portable;
  variant.training = false;
  return Forward{{variant, pass.operands, pass.states}, unsaved}.run();
}

/// Returns the output. In inference, it appends the later levels' inputs to `results` if asked.
at::Tensor run_levels(Execution& execution, std::vector<at::Tensor>& results) {
  const Call& call = execution.call;
  const PerLevel<Level>& levels = execution.levels;
  const bool returns_inputs = call.returns_inputs && !call.trains();
  if (call.input.is_meta()) {
    for (std::size_t depth = 1; returns_inputs && depth < levels.size(); ++depth) {
      results.push_back(empty_steps(call, levels[depth].features, call.dtype));
    }
    return empty_steps(call, levels[0].directions * levels[0].width(), call.dtype);
  }
  if constexpr (kWithCuda) {
    if (levels[0].is_one_launch()) {
      at::Tensor output = forward_in_one_launch(execution);
      for (std::size_t depth = 1; returns_inputs && depth < levels.size(); ++depth) {
        const at::Tensor& padded = execution.operands[depth].input;
        results.push_back(subview(padded, 2, 0, levels[depth].features).contiguous());
      }
      return output;
    }
  }

  if (call.trains()) {
    // All levels' operands stay until backward anyway, so one launch can copy them.
    execution.prepare_operands(0, levels.size(), call.input);
  }
  at::Tensor features = call.input;
  for (std::size_t depth = 0; depth < levels.size(); ++depth) {
    features = dropped(call, depth, features);
    if (depth > 0 && returns_inputs) {
      results.push_back(features);
    }
    execution.prepare_operands(depth, depth + 1, std::exchange(features, {}));
    features = run_level(execution.forward(depth));
    if (!call.trains()) {
      execution.operands[depth] = {};
      execution.activations[depth] = {};
    }
  }
  // Only the GPU's fused kernel writes the rounded cells itself.
  const States& states = execution.states[0];
  if (states.rounded_cells.defined() &&
      (features.is_cpu() || std::ranges::count(levels, Path::Portable, &Level::path) > 0)) {
    backend_of(features).copy(Copy{states.leaving, states.rounded_cells});
  }
  return features;
}

/// Says what one of `Call::sources` is.
struct Source {
  enum Role : std::uint8_t { Input, Cell, History, Weight, Bias } role;
  std::size_t layer = 0;
  std::size_t index = 0;  ///< The stage of a cell or a weight, or which of two biases it is.
};

c10::SmallVector<Source, 16> list_sources(const Call& call) {
  c10::SmallVector<Source, 16> all{Source{Source::Input}};
  for (std::size_t stage = 0; stage < call.cells.size(); ++stage) {
    all.push_back({Source::Cell, 0, stage});
  }
  for (std::size_t layer = 0; layer < call.layers(); ++layer) {
    if (call.history_of(layer).defined()) {
      all.push_back({Source::History, layer});
    }
  }
  for (std::size_t index = 0; index < call.weights.size(); ++index) {
    all.push_back({Source::Weight, index / call.stages(), index % call.stages()});
  }
  for (std::size_t index = 0; index < call.biases.size(); ++index) {
    all.push_back({Source::Bias, index / call.bias_terms(), index % call.bias_terms()});
  }
  return all;
}

void restore_saved(Execution& execution, at::TensorList saved) {
  const at::Tensor* next = saved.begin();
  execution.visit_saved([&](at::Tensor& slot, c10::SymIntArrayRef shape, at::ScalarType dtype) {
    TORCH_CHECK(next != saved.end(), "kept must hold all that forward saved, got ", saved.size());
    check_tensor("a saved tensor", *next, shape, dtype, execution.call.input);
    slot = *next++;
    // A hook on saved tensors may have given it back with any address and strides.
    const auto bytes = static_cast<int>(execution.levels[0].alignment);
    if (!slot.is_meta() &&
        !(slot.is_contiguous() && kernels::cuda::is_aligned(address(slot), bytes))) {
      slot = slot.clone(at::MemoryFormat::Contiguous);
    }
  });
}

/// Returns a gradient, which may be undefined, for each of forward's results that has one.
Tensors checked_grads(const Call& call, const Level& level,
                      const c10::List<OptionalTensor>& given) {
  const at::Tensor& input = call.input;
  Tensors grads(kLaterInputs + call.windows.size() - 1);
  TORCH_CHECK(given.size() <= grads.size(), "grads must have at most ", grads.size(), " entries");
  for (std::size_t index = 0; index < given.size(); ++index) {
    grads[index] = materialized(given.get(index).value_or(at::Tensor()));
    const std::int64_t units = level.units[index == kLastCells ? 0 : level.last_stage()];
    if (index == kLastCells || index == kLastOutputs) {
      check_operand("a state's gradient", grads[index],
                    {std::ssize(call.reversed), call.layout.sequences(input), units}, input);
    } else if (grads[index].defined()) {
      check_tensor("a gradient", grads[index],
                   {input.sym_size(0), input.sym_size(1), level.directions * level.width()},
                   call.dtype, input);
    }
  }
  return grads;
}

StageStates backward_states(const Call& call, const Level& level, const Tensors& result_grads) {
  StageStates states{States{.entering = dense_as(result_grads[kLastCells], level.cell_type())}};
  if (call.returns_second_cell()) {
    states[1].entering = dense_as(result_grads[kLastOutputs], level.cell_type());
  } else {
    states[level.last_stage()].last_outputs = dense_as(result_grads[kLastOutputs], call.dtype);
  }
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    states[stage].first_cells = dense_as(entry(call.cells, stage), level.cell_type());
    states[stage].leaving = empty_states(call, level.units[stage], level.cell_type());
    attach_relay(states[stage]);
  }
  return states;
}

/// Runs from the last level down to `lowest`. The first cells' gradients end up in the states.
void run_backward(Execution& execution, const Tensors& result_grads, c10::ArrayRef<Wanted> wanted,
                  std::size_t lowest, PerLevel<Grads>& grads) {
  const Call& call = execution.call;
  const Level& first = execution.levels[0];
  execution.states = backward_states(call, first, result_grads);
  at::Tensor grad = result_grads[kOutput];
  if constexpr (kWithCuda) {
    // The small path saves what the portable one does, so that one can take the other cases.
    const at::TensorList later_grads = at::TensorList(result_grads).slice(kLaterInputs);
    if (first.path == Path::Small && std::ranges::none_of(wanted, &Wanted::histories) &&
        std::ranges::none_of(later_grads, &at::Tensor::defined)) {
      return backward_in_one_launch(execution, grad, wanted, lowest, grads);
    }
  }
  if (!grad.defined()) {
    grad = call.input.new_zeros({}, call.dtype)
               .expand({call.input.size(0), call.input.size(1), first.directions * first.width()});
  }
  execution.prepare_operands(lowest, execution.levels.size(), call.input);
  for (std::size_t depth = execution.levels.size(); depth-- > lowest;) {
    // These move here, so that each level's memory is freed as soon as it is done.
    Level level = execution.levels[depth];
    const Operands operands = std::move(execution.operands[depth]);
    Activations activations = std::move(execution.activations[depth]);
    if (has_lost_fused_path(level)) {
      level.saves_gate_matrix = true;
      Forward{{level, operands, forward_states(call, level)}, activations}.run();
    }
    Backward{{level, operands, execution.states}, activations, wanted[depth], grads[depth]}.run(
        std::exchange(grad, {}));
    for (int direction = 0; wanted[0].cells && direction < level.directions; ++direction) {
      if (const at::Tensor& window_grad = grads[depth].first_cells[direction];
          window_grad.defined()) {
        subview(execution.states[0].leaving, 0, level.layer(direction), 1).add_(window_grad);
      }
    }
    if (depth > lowest) {
      grad = subview(as_steps(std::exchange(grads[depth].input, {}), operands.input), 2, 0,
                     level.features);
      const at::Tensor& returned = result_grads[kLaterInputs + depth - 1];
      grad = dropped(call, depth, returned.defined() ? grad.add_(returned) : grad);
    }
  }
}

std::vector<at::Tensor> backward_kernel(const Call& call, const c10::List<OptionalTensor>& given,
                                        at::TensorList saved, at::IntArrayRef positions,
                                        at::ScalarType input_type, bool may_share) {
  const BelowAutograd guard(call.input);
  if (has_lazy_sources(call)) {
    return backward_kernel(call.with_sources(c10::fmap(call.sources(), materialized)), given, saved,
                           positions, input_type, may_share);
  }
  Execution execution(call);
  const Level& first = execution.levels[0];
  TORCH_CHECK(call.trains() && call.has_kernels(), "backward needs steps, and its forward's plan");
  check_floating("the input's gradient", input_type);
  restore_saved(execution, saved);
  const Tensors result_grads = checked_grads(call, first, given);

  // Backward stops at the lowest level that has a wanted source.
  const auto sources = list_sources(call);
  PerLevel<Wanted> wanted(execution.levels.size());
  std::size_t lowest = wanted.size();
  for (const std::int64_t position : positions) {
    TORCH_CHECK_INDEX(position >= 0 && position < std::ssize(sources), "no source ", position);
    const auto [role, layer, index] = sources[position];
    Wanted& of_level = wanted[layer / call.directions()];
    of_level.input |= role == Source::Input || role == Source::History;
    of_level.histories |= role == Source::History;
    of_level.weights[index] |= role == Source::Weight;
    of_level.biases |= role == Source::Bias;
    of_level.cells |= role == Source::Cell;
    lowest = std::min(lowest, layer / call.directions());
  }
  for (std::size_t depth = lowest + 1; depth < wanted.size(); ++depth) {
    wanted[depth].input = true;
  }

  PerLevel<Grads> grads(wanted.size(), {call.dtype});
  grads[0].input_type = input_type == first.cell_type() ? input_type : call.dtype;
  if (!call.input.is_meta()) {
    run_backward(execution, result_grads, wanted, lowest, grads);
  }

  const std::vector<at::Tensor> tensors = call.sources();
  return c10::fmap(positions, [&](std::int64_t position) {
    const Source& source = sources[position];
    const bool is_input = source.role == Source::Input;
    const at::ScalarType dtype = is_input ? input_type : tensors[position].scalar_type();
    if (call.input.is_meta()) {
      return is_input ? empty_steps(call, first.padded_features, dtype)
                      : empty(call, tensors[position].sym_sizes(), dtype);
    }
    const Grads& found = grads[source.layer / call.directions()];
    const std::size_t direction = source.layer % call.directions();
    const bool has_second_bias = source.index > 0 && found.second_biases[direction].defined();
    const std::array by_role{&found.input, &std::as_const(execution.states[source.index].leaving),
                             &found.histories[direction], &found.weights[source.index][direction],
                             &(has_second_bias ? found.second_biases : found.biases)[direction]};
    const at::Tensor grad =
        dense_as(is_input ? as_steps(found.input, call.input) : *by_role[source.role], dtype);
    // The two biases have equal gradients, but a caller may change either one in place.
    const bool repeats_first_bias = source.index > 0 && grad.is_same(found.biases[direction]);
    const bool is_unwanted_view = grad.storage_offset() > 0 && !may_share;
    return repeats_first_bias || is_unwanted_view ? grad.clone() : grad;
  });
}

}  // namespace

std::vector<at::Tensor> forward_kernel(const Call& call) {
  if (!call.has_kernels()) {
    return composed(call);
  }
  const BelowAutograd guard(call.input);
  if (has_lazy_sources(call)) {
    return forward_kernel(call.with_sources(c10::fmap(call.sources(), materialized)));
  }
  Execution execution(call);
  execution.states = forward_states(call, execution.levels[0]);
  const States& first = execution.states[0];
  const States& last = execution.states[call.stages() - 1];
  std::vector<at::Tensor> results{
      at::Tensor(), first.rounded_cells.defined() ? first.rounded_cells : first.leaving,
      call.returns_second_cell() ? last.leaving : last.last_outputs};
  at::Tensor output = run_levels(execution, results);
  results[kOutput] = std::move(output);
  if (call.trains()) {
    execution.visit_saved([&](at::Tensor& saved, c10::SymIntArrayRef shape, at::ScalarType dtype) {
      results.push_back(
          saved.defined() ? saved : at::zeros_symint(shape, call.input.options().dtype(dtype)));
    });
  }
  return results;
}

Execution::Execution(const Call& call)
    : call(call),
      levels(plan_levels(call, call.trains())),
      operands(levels.size()),
      activations(levels.size()) {}

at::Tensor Forward::run() const {
  allocate_checkpoints();
  if (level.path == Path::FusedCpu) {
    return fused_on_cpu();
  }
  if constexpr (kWithCuda) {
    if (level.path == Path::Fused) {
      return fused();
    }
  }
  return portable();
}

void Backward::run(at::Tensor output_grad) const {
  if constexpr (kWithCuda) {
    if (level.path == Path::Fused) {
      return fused(std::move(output_grad));
    }
  }
  portable(std::move(output_grad));
}

at::Tensor Forward::allocate_output() const {
  const at::Tensor& input = operands.input;
  return allocate({input.size(0), input.size(1), level.directions * level.width()}, input);
}

void Forward::allocate_checkpoints() const {
  for (int stage = 0; level.training && stage < level.kind->stages; ++stage) {
    activations.checkpoints[stage] =
        allocate({level.checkpoint_count(stage, operands.input).expect_int()}, operands.input,
                 level.cell_type());
  }
}

at::Tensor Forward::allocate_cells(int direction) const {
  const std::int64_t units = level.units[0];
  const at::Tensor matrix = allocate({operands.tokens(), level.padded_cells}, operands.input);
  if (units < level.padded_cells) {
    backend_of(matrix).clear(subview(matrix, 1, units, level.padded_cells - units));
  }
  activations.cells[direction] = as_steps(matrix, operands.input);
  return subview(activations.cells[direction], 2, 0, units);
}

void Forward::output_cells(int direction, const at::Tensor& output) const {
  if (level.kind->is_gru) {
    level.output_part(output, direction, 0)
        .copy_(subview(activations.cells[direction], 2, 0, level.units[0]));
  }
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "_levels", TORCH_FN(WithCall<forward_kernel>::kernel));
  implement_kernel(library, "_levels_backward", TORCH_FN(WithCall<backward_kernel>::kernel));
}

}  // namespace torchqrnn::ops::levels
