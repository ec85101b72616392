// The pair below autograd, on every device. On the meta device it only allocates.
#include <ATen/OpMathType.h>
#include <ATen/core/functional.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "ops/common/dispatch.h"
#include "ops/levels/operands.h"

namespace torchqrnn::ops::levels {
namespace {

struct BelowAutograd {
  explicit BelowAutograd(const at::Tensor& input) : device(input.device()) {}

  c10::DeviceGuard device;
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset};
};

/// Whether the tensor's memory does not hold its values: a negation is pending, as after `conj()`,
/// or it is zeros without any memory, as the gradient of `sgn()` is. The dispatcher resolves both
/// for other arguments, but does not look into optional lists.
bool is_lazy(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor());
}

at::Tensor materialized(const at::Tensor& tensor) {
  if (!is_lazy(tensor)) {
    return tensor;
  }
  return tensor.is_neg() ? tensor.resolve_neg()
                         : at::zeros_symint(tensor.sym_sizes(), tensor.options());
}

bool has_lazy_sources(const Call& call) {
  return std::ranges::any_of(
      std::array{call.cells, call.histories, call.weights, call.biases},
      [](at::TensorList list) { return std::ranges::any_of(list, is_lazy); });
}

at::Tensor room(const Call& call, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return call.input.is_meta() ? call.input.new_empty_symint(shape, at::dtype(dtype))
                              : allocate(C10_AS_INTARRAYREF_SLOW(shape), call.input, dtype);
}

at::Tensor room_for_steps(const Call& call, std::int64_t features, at::ScalarType dtype) {
  return room(call, {call.input.sym_size(0), call.input.sym_size(1), features}, dtype);
}

at::Tensor room_for_states(const Call& call, std::int64_t units, at::ScalarType dtype) {
  return room(call, {std::ssize(call.reversed), call.layout.sequences(call.input), units}, dtype);
}

/// In inference each level takes its fastest path. In training the plan has chosen.
Levels planned_levels(const Call& call) {
  Levels levels = checked_levels(call);
  const Backend& backend = backend_of(call.input);
  const std::int64_t alignment = call.trains() ? call.plan[kAlignment] : backend.alignment;
  TORCH_CHECK(alignment == backend.alignment || call.input.is_meta(),
              "the plan was made for another device");
  if (backend.plan != nullptr) {
    backend.plan(levels, call.input, call.trains());
  }
  const bool is_small =
      levels[0].path == Path::Small && std::ranges::all_of(levels, &Level::keeps_gates);
  for (Level& level : levels) {
    if (call.trains() && !is_small) {
      level.path = !level.keeps_gates && level.may_fuse() ? Path::Fused : Path::Portable;
    }
    pad_sizes(level, alignment, call.trains());
  }
  return levels;
}

void attach_relay(States& states) {
  states.relay = Relaying::current();
  if (states.relay != nullptr) {
    states.entering = states.entering.defined() ? states.entering.clone()
                                                : states.leaving.new_zeros(states.leaving.sizes());
  }
}

/// Only the first stage's last cells and the last stage's last outputs are returned.
StageStates forward_states(const Call& call, const Level& level) {
  const at::ScalarType cell_type = at::toOpMathType(call.dtype);
  StageStates states;
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    const at::Tensor first = dense_as(entry(call.cells, stage), cell_type);
    const std::int64_t units = level.stages[stage].units;
    states[stage] = {first, room_for_states(call, units, cell_type),
                     room_for_states(call, units, call.dtype), first};
    attach_relay(states[stage]);
  }
  if (call.rounds_cells && cell_type != call.dtype) {
    states[0].rounded_cells = room_for_states(call, level.stages[0].units, call.dtype);
  }
  return states;
}

/// A graph may have planned the fused kernel and now run without it, as when TF32 was switched off
/// since. It then keeps no gates, and backward may find the switch either way.
bool has_lost_its_path(const Call& call, const Level& level) {
  return call.trains() && !level.keeps_gates && level.path == Path::Portable;
}

at::Tensor run_level(const Call& call, Level& level, at::Tensor input, StageStates& states) {
  stage_operands({&level, 1}, call, input);
  input.reset();
  states[0].row = states[1].row = static_cast<std::int64_t>(level.row);
  if (!has_lost_its_path(call, level)) {
    return forward(level, states, call.trains());
  }
  Level portable = level;
  if (level.can_fuse) {
    level.path = Path::Fused;
    forward(level, states, /*training=*/true);
    level.path = Path::Portable;
  }
  return forward(portable, states, /*training=*/false);
}

/// Adds the later inputs to the results, if they are asked for and not kept.
at::Tensor run_levels(const Call& call, Levels& levels, StageStates& states,
                      std::vector<at::Tensor>& results) {
  const bool returns_inputs = call.returns_inputs && !call.trains();
  if (levels[0].is_one_launch() && !call.input.is_meta()) {
    at::Tensor output = backend_of(call.input).forward_in_one_launch(call, levels, states);
    for (std::size_t depth = 1; returns_inputs && depth < levels.size(); ++depth) {
      results.push_back(without_padding(levels[depth], levels[depth].input).contiguous());
    }
    return output;
  }
  if (call.trains() && !call.input.is_meta()) {
    // It keeps them all, so one launch can copy them.
    stage_operands(levels, call, call.input);
  }
  at::Tensor features = call.input;
  bool has_rounded = true;
  for (Level& level : levels) {
    features =
        call.input.is_meta() ? features : dropped(features, level.dropout_mask, call.dropout);
    if (level.row > 0 && returns_inputs) {
      results.push_back(features);
    }
    features = call.input.is_meta()
                   ? room_for_steps(call, level.directions * level.width(), call.dtype)
                   : run_level(call, level, std::move(features), states);
    has_rounded = has_rounded && (level.path == Path::Fused || call.input.is_meta());
    if (!call.trains()) {
      level = {};
    }
  }
  if (states[0].rounded_cells.defined() && !has_rounded) {
    backend_of(features).copy(Copy{states[0].leaving, states[0].rounded_cells});
  }
  return features;
}

std::vector<at::Tensor> forward_kernel(const Call& call) {
  if (call.is_empty()) {
    return composed(call);
  }
  const BelowAutograd guard(call.input);
  if (has_lazy_sources(call)) {
    return forward_kernel(call.with_sources(c10::fmap(call.sources(), materialized)));
  }
  Levels levels = planned_levels(call);
  StageStates states = forward_states(call, levels[0]);
  const at::Tensor& rounded_cells = states[0].rounded_cells;
  const States& last = states[levels[0].last_stage()];
  std::vector<at::Tensor> results{
      at::Tensor(), rounded_cells.defined() ? rounded_cells : states[0].leaving,
      returns_second_cell(call, *levels[0].kind) ? last.leaving : last.last_outputs};
  at::Tensor output = run_levels(call, levels, states, results);
  results[kOutput] = std::move(output);
  if (call.trains()) {
    visit_kept(call, levels, [&](at::Tensor& kept, c10::SymIntArrayRef shape, at::ScalarType type) {
      results.push_back(kept.defined() ? kept
                                       : at::zeros_symint(shape, call.input.options().dtype(type)));
    });
  }
  return results;
}

/// One of `Call::sources`, and where its gradient comes from.
struct Source {
  enum Role : std::uint8_t { Input, Cell, History, Weight, Bias } role;
  std::size_t row = 0;
  int stage = 0;  ///< Or which of two biases it is.
};

c10::SmallVector<Source, 16> list_sources(const Call& call, const Levels& levels) {
  const int stages = levels[0].kind->stages;
  c10::SmallVector<Source, 16> all{Source{Source::Input}};
  for (int stage = 0; stage < std::ssize(call.cells); ++stage) {
    all.push_back({Source::Cell, 0, stage});
  }
  for (std::size_t row = 0; row < call.reversed.size(); ++row) {
    if (call.history(row).defined()) {
      all.push_back({Source::History, row});
    }
  }
  for (std::size_t index = 0; index < call.weights.size(); ++index) {
    all.push_back({Source::Weight, index / stages, static_cast<int>(index % stages)});
  }
  for (std::size_t index = 0; index < call.biases.size(); ++index) {
    all.push_back(
        {Source::Bias, index / call.bias_terms(), static_cast<int>(index % call.bias_terms())});
  }
  return all;
}

void restore_kept(const Call& call, Levels& levels, at::TensorList kept) {
  TORCH_CHECK(call.trains() && !call.is_empty(), "backward needs steps, and its forward's plan");
  const at::Tensor* next = kept.begin();
  visit_kept(call, levels, [&](at::Tensor& own, c10::SymIntArrayRef shape, at::ScalarType dtype) {
    TORCH_CHECK(next != kept.end(), "kept must hold all that forward kept, got ", kept.size());
    check_tensor("a kept tensor", *next, shape, dtype, call.input);
    own = next->is_meta() ? *next : aligned_again(*next);
    ++next;
  });
}

Tensors checked_grads(const Call& call, const Level& level,
                      const c10::List<OptionalTensor>& given) {
  const at::Tensor& input = call.input;
  Tensors grads(kLaterInputs + call.windows.size() - 1);
  TORCH_CHECK(given.size() <= grads.size(), "grads must have at most ", grads.size(), " entries");
  for (std::size_t index = 0; index < given.size(); ++index) {
    grads[index] = materialized(given.get(index).value_or(at::Tensor()));
    const std::int64_t units = index == kLastCells ? level.stages[0].units : level.output_units();
    if (grads[index].defined() && (index == kLastCells || index == kLastOutputs)) {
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

/// From the last level down to `lowest`. Returns the gradients of each stage's first cells.
PerStage<at::Tensor> run_backward(const Call& call, Levels& levels, const Tensors& result_grads,
                                  c10::ArrayRef<Wanted> wanted, std::size_t lowest,
                                  c10::SmallVectorImpl<Grads>& grads) {
  const at::ScalarType cell_type = at::toOpMathType(call.dtype);
  StageStates states{States{.entering = dense_as(result_grads[kLastCells], cell_type)}};
  if (returns_second_cell(call, *levels[0].kind)) {
    states[1].entering = dense_as(result_grads[kLastOutputs], cell_type);
  } else {
    states[levels[0].last_stage()].last_outputs = dense_as(result_grads[kLastOutputs], call.dtype);
  }
  for (int stage = 0; stage < levels[0].kind->stages; ++stage) {
    states[stage].first_cells = dense_as(entry(call.cells, stage), cell_type);
    states[stage].leaving = room_for_states(call, levels[0].stages[stage].units, cell_type);
    attach_relay(states[stage]);
  }
  at::Tensor grad = result_grads[kOutput];
  if (levels[0].path == Path::Small && std::ranges::none_of(wanted, &Wanted::histories) &&
      std::ranges::none_of(at::TensorList(result_grads).slice(kLaterInputs),
                           &at::Tensor::defined)) {
    backend_of(call.input)
        .backward_in_one_launch(call, levels, grad, states, wanted, lowest, grads);
    return {states[0].leaving, states[1].leaving};
  }
  if (!grad.defined()) {
    grad = call.input.new_zeros({}, call.dtype)
               .expand({call.input.size(0), call.input.size(1),
                        levels[0].directions * levels[0].width()});
  }
  for (Level& level : levels) {
    level.path = level.path == Path::Fused ? Path::Fused : Path::Portable;
  }
  stage_operands(std::span(levels).subspan(lowest), call, call.input);
  for (std::size_t depth = levels.size(); depth-- > lowest;) {
    Level level = std::move(levels[depth]);
    states[0].row = states[1].row = static_cast<std::int64_t>(level.row);
    if (has_lost_its_path(call, level)) {
      StageStates again = forward_states(call, level);
      again[0].row = again[1].row = states[0].row;
      level.keeps_gates = true;
      forward(level, again, /*training=*/true);
    }
    backward(level, std::exchange(grad, {}), states, wanted[depth], grads[depth]);
    for (int direction = 0; direction < level.directions; ++direction) {
      if (const at::Tensor& tap = grads[depth].first_cells[direction];
          tap.defined() && wanted[0].cells) {
        states[0].row_of(states[0].leaving, direction).add_(tap);
      }
    }
    if (depth > lowest) {
      grad = without_padding(level, steps_of(std::exchange(grads[depth].input, {}), level.input));
      const at::Tensor& returned = result_grads[kLaterInputs + depth - 1];
      grad = dropped(returned.defined() ? grad.add_(returned) : grad, level.dropout_mask,
                     call.dropout);
    }
  }
  return {states[0].leaving, states[1].leaving};
}

std::vector<at::Tensor> backward_kernel(const Backward& given, const Call& call) {
  const BelowAutograd guard(call.input);
  if (has_lazy_sources(call)) {
    return backward_kernel(given, call.with_sources(c10::fmap(call.sources(), materialized)));
  }
  Levels levels = planned_levels(call);
  restore_kept(call, levels, given.kept);
  const Tensors result_grads = checked_grads(call, levels[0], given.grads);
  const at::ScalarType cell_type = at::toOpMathType(call.dtype);
  check_floating("the input's gradient", given.input_type);
  const auto sources = list_sources(call, levels);
  c10::SmallVector<Wanted, 4> wanted(levels.size());
  std::size_t lowest = levels.size();
  for (const std::int64_t position : given.wanted) {
    TORCH_CHECK_INDEX(position >= 0 && position < std::ssize(sources), "no source ", position);
    const auto [role, row, stage] = sources[position];
    Wanted& own = wanted[row / call.directions()];
    own.input = own.input || role == Source::Input || role == Source::History;
    own.histories = own.histories || role == Source::History;
    own.weights[stage] = own.weights[stage] || role == Source::Weight;
    own.biases = own.biases || role == Source::Bias;
    own.cells = own.cells || role == Source::Cell;
    lowest = std::min(lowest, row / call.directions());
  }
  c10::SmallVector<Grads, 4> grads(levels.size(), {call.dtype});
  grads[0].input_type = given.input_type == cell_type ? cell_type : call.dtype;
  for (std::size_t depth = lowest + 1; depth < levels.size(); ++depth) {
    wanted[depth].input = true;
  }
  const std::int64_t features = levels[0].padded_features;
  const PerStage<at::Tensor> cell_grads =
      call.input.is_meta() ? PerStage<at::Tensor>()
                           : run_backward(call, levels, result_grads, wanted, lowest, grads);

  const std::vector<at::Tensor> tensors = call.sources();
  std::vector<at::Tensor> results;
  for (const std::int64_t position : given.wanted) {
    const auto [role, row, stage] = sources[position];
    const at::Tensor& source = tensors[position];
    const at::ScalarType dtype = role == Source::Input ? given.input_type : source.scalar_type();
    if (call.input.is_meta()) {
      results.push_back(role == Source::Input ? room_for_steps(call, features, dtype)
                                              : room(call, source.sym_sizes(), dtype));
      continue;
    }
    const Grads& own = grads[row / call.directions()];
    const std::size_t direction = row % call.directions();
    const std::array by_role{
        &own.input, &cell_grads[stage], &own.histories[direction], &own.weights[stage][direction],
        stage > 0 && own.addends[direction].defined() ? &own.addends[direction]
                                                      : &own.biases[direction]};
    const at::Tensor grad =
        dense_as(role == Source::Input ? steps_of(own.input, call.input) : *by_role[role], dtype);
    // The two biases have equal gradients, but a caller may change either one in place.
    const bool is_first_bias = stage > 0 && grad.is_same(own.biases[direction]);
    const bool is_unwanted_view = grad.storage_offset() > 0 && !given.may_share;
    results.push_back(is_first_bias || is_unwanted_view ? grad.clone() : grad);
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "_levels", TORCH_FN(Flat<>::forward<forward_kernel>));
  implement_kernel(library, "_levels_backward", TORCH_FN(Flat<>::backward<backward_kernel>));
}

}  // namespace torchqrnn::ops::levels
