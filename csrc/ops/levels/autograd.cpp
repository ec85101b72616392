// The pair's autograd node. It holds tensors and plain numbers only, so that hooks on saved
// tensors, checkpointing and compiled autograd all work.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include <bit>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/common/replay.h"
#include "ops/levels/operands.h"

namespace torchqrnn::ops::levels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::DimVector plan_training(const Call& call) {
  const Backend& backend = backend_of(call.input);
  Levels levels = checked_levels(call);
  Level& first = levels[0];
  pad_sizes(first, backend.alignment, /*training=*/true);
  // The composed form keeps a window, or no input at all, so a program may overwrite it then.
  const bool may_change = first.window > 1 || !call.histories.empty() ||
                          call.layout.has_padding() || !call.weights[0].requires_grad();
  const bool is_copied = call.input.scalar_type() != call.dtype ||
                         first.padded_features != first.features ||
                         !call.input.is_contiguous_or_false();
  at::DimVector plan{backend.alignment, may_change || is_copied ? 1 : 0};
  if (backend.plan != nullptr) {
    backend.plan(levels, call.input, /*training=*/true);
  }
  for (const Level& level : levels) {
    plan.push_back(level.path == Path::Fused ? 0 : 1);
  }
  return plan;
}

/// A call's fields as tensors and integers. A list or an optional integer is its length, and then
/// its entries.
struct Record {
  variable_list tensors;
  std::vector<std::int64_t> numbers;
  std::size_t tensors_read = 0;
  std::size_t numbers_read = 0;

  template <typename Field>
  void write(const Field& field) {
    if constexpr (std::is_same_v<Field, at::TensorList>) {
      numbers.push_back(std::ssize(field));
      tensors.insert(tensors.end(), field.begin(), field.end());
    } else if constexpr (std::is_same_v<Field, at::IntArrayRef>) {
      numbers.push_back(std::ssize(field));
      numbers.insert(numbers.end(), field.begin(), field.end());
    } else if constexpr (std::is_convertible_v<Field, OptionalTensor>) {
      tensors.push_back(OptionalTensor(field).value_or(at::Tensor()));
    } else if constexpr (std::is_same_v<Field, std::string_view>) {
      numbers.push_back(&kind_named(field) - kKinds.data());
    } else if constexpr (std::is_same_v<Field, double>) {
      numbers.push_back(std::bit_cast<std::int64_t>(field));
    } else if constexpr (std::is_same_v<Field, std::optional<std::int64_t>>) {
      write(field ? at::IntArrayRef(*field) : at::IntArrayRef());
    } else {
      numbers.push_back(static_cast<std::int64_t>(field));
    }
  }

  template <typename Field>
  void read(Field& field) {
    if constexpr (std::is_same_v<Field, at::TensorList>) {
      field = at::TensorList(tensors).slice(tensors_read, numbers[numbers_read++]);
      tensors_read += field.size();
    } else if constexpr (std::is_same_v<Field, at::IntArrayRef>) {
      field = at::IntArrayRef(numbers).slice(numbers_read + 1, numbers[numbers_read]);
      numbers_read += 1 + field.size();
    } else if constexpr (std::is_convertible_v<Field, OptionalTensor>) {
      if (const at::Tensor& tensor = tensors[tensors_read++]; tensor.defined()) {
        field = tensor;
      }
    } else if constexpr (std::is_same_v<Field, std::string_view>) {
      field = kKinds.at(numbers[numbers_read++]).name;
    } else if constexpr (std::is_same_v<Field, double>) {
      field = std::bit_cast<double>(numbers[numbers_read++]);
    } else if constexpr (std::is_same_v<Field, std::optional<std::int64_t>>) {
      at::IntArrayRef value;
      read(value);
      field = value.empty() ? Field() : value[0];
    } else {
      field = static_cast<Field>(numbers[numbers_read++]);
    }
  }
};

/// The first features of a kept input of this level.
at::Tensor unpadded(const Call& call, std::size_t depth, const at::Tensor& steps) {
  const at::Tensor& weight = call.weights[call.weights.size() / call.windows.size() * depth];
  const std::int64_t features = fixed_size(weight, 1) / call.windows[depth];
  return !steps.defined() || steps.sym_size(2) == features ? steps : steps.narrow(2, 0, features);
}

/// Puts the kept copies of the input and the histories in the sources' places.
void stand_in_for_inputs(const Call& call, at::TensorList kept, variable_list& sources) {
  const at::Tensor* next = &kept[call.windows.size() - 1];
  sources[0] = unpadded(call, 0, *next++);
  auto history = sources.begin() + 1 + std::ssize(call.cells);
  for (std::size_t row = 0; !call.histories.empty() && row < call.reversed.size(); ++row) {
    if (const std::size_t depth = row / call.directions(); call.windows[depth] > 1) {
      *history++ = unpadded(call, depth, *next++);
    }
  }
}

/// The sources may be copies, so the node's own edges are what ties a replay to the graph.
variable_list replayed(Call call, variable_list sources, const variable_list& grads) {
  for (std::size_t edge = 0; edge < sources.size(); ++edge) {
    sources[edge] = sources[edge].variable_data();
    torch::autograd::impl::set_gradient_edge(sources[edge],
                                             torch::autograd::get_current_node()->next_edge(edge));
  }
  call.plan = {};
  call.returns_inputs = grads.size() > kLaterInputs;
  return replayed_grads(sources, grads, [&](const variable_list& aliases) {
    return composed(call.with_sources(aliases));
  });
}

struct LevelsFunction : torch::autograd::Function<LevelsFunction> {
  /// Returns this many of the operator's results.
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/, Call call,
                               std::size_t count) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list results = levels::forward(call);
    Record record;
    record.write(at::TensorList(results).slice(kLaterInputs));
    record.write(call.input.scalar_type());
    const auto first_source = std::ssize(record.tensors);
    std::apply([&](const auto&... fields) { (record.write(fields), ...); }, call.fields());
    if (call.plan[kKeepsInput] != 0) {
      const auto input = record.tensors.begin() + first_source;
      input->reset();
      std::fill_n(input + 1 + std::ssize(call.cells), call.histories.size(), at::Tensor());
    }
    for (at::Tensor& tensor : record.tensors) {
      tensor = tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
    }
    context->save_for_backward(std::move(record.tensors));
    context->saved_data["numbers"] = std::move(record.numbers);
    if (Relay* relay = Relaying::current()) {
      context->saved_data["relay"] =
          at::IValue::make_capsule(c10::intrusive_ptr<Relay>::reclaim_copy(relay));
    }
    context->set_materialize_grads(false);
    results.resize(std::min(count, results.size()));
    const std::size_t differentiable = std::min(kLaterInputs + call.windows.size() - 1, count);
    context->mark_non_differentiable({results.begin() + differentiable, results.end()});
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    Record record{context->get_saved_variables(), context->saved_data["numbers"].toIntVector()};
    at::TensorList kept;
    at::ScalarType input_type{};
    Call call;
    record.read(kept);
    record.read(input_type);
    std::apply([&](auto&... fields) { (record.read(fields), ...); }, call.fields());
    variable_list sources = call.sources();
    if (call.plan[kKeepsInput] != 0) {
      stand_in_for_inputs(call, kept, sources);
    }
    grads.resize(std::min(grads.size(), kLaterInputs + call.windows.size() - 1));
    for (std::size_t index = kLaterInputs; index < grads.size(); ++index) {
      grads[index] = unpadded(call, 1 + index - kLaterInputs, grads[index]);
    }
    const auto relay = context->saved_data.find("relay");
    const Relaying relaying(relay == context->saved_data.end()
                                ? nullptr
                                : dynamic_cast<Relay*>(relay->second.toCapsule().get()));
    variable_list results =
        at::GradMode::is_enabled() || std::ranges::any_of(grads, needs_composed_form)
            ? replayed(call, sources, grads)
            : from_kernels(context, call.with_sources(sources), grads, kept, input_type);
    results.resize(sources.size() + 2);
    return results;
  }

  static variable_list from_kernels(AutogradContext* context, Call call, const variable_list& grads,
                                    at::TensorList kept, at::ScalarType input_type) {
    static const auto op = find_operator<Flat<>::BackwardSignature>("torchqrnn::_levels_backward");
    variable_list results(call.sources().size());
    at::DimVector wanted;
    for (std::int64_t edge = 0; edge < std::ssize(results); ++edge) {
      if (context->needs_input_grad(edge)) {
        wanted.push_back(edge);
      }
    }
    const c10::List<OptionalTensor> given(c10::fmap(grads, if_defined));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list found = Flat<>::call(op, call, given, kept, wanted, input_type, is_unobserved());
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      results[wanted[index]] = std::move(found[index]);
    }
    results[0] = unpadded(call, 0, results[0]);
    return results;
  }
};

std::vector<at::Tensor> autograd_levels(Call call) {
  const variable_list sources = call.sources();
  if (std::ranges::any_of(sources, needs_composed_form) || call.is_empty()) {
    return composed(call);
  }
  if (!at::GradMode::is_enabled() || std::ranges::none_of(sources, &at::Tensor::requires_grad)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return forward(std::move(call));
  }
  if (call.trains()) {
    return LevelsFunction::apply(at::TensorList(sources), call, SIZE_MAX);
  }
  const at::DimVector plan = plan_training(call);
  call.plan = plan;
  const std::size_t later_inputs = call.returns_inputs ? call.windows.size() - 1 : 0;
  variable_list results =
      LevelsFunction::apply(at::TensorList(sources), call, kLaterInputs + later_inputs);
  for (std::size_t index = kLaterInputs; index < results.size(); ++index) {
    results[index] = unpadded(call, 1 + index - kLaterInputs, results[index]);
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_levels", TORCH_FN(Flat<>::forward<autograd_levels>));
  library.impl("_levels_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchqrnn::ops::levels
