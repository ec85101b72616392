// The pair's autograd node. It holds only tensors and plain values, so that hooks on saved tensors,
// activation checkpointing and compiled autograd all work.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {
namespace {

/// Returns the `Call::plan` that both operators will follow.
at::DimVector plan_training(const Call& call) {
  const PerLevel<Level> levels = plan_levels(call, /*training=*/true);
  const Level& first = levels[0];
  // In these cases a layer made of torch's operators would save a window, or no input at all. A
  // program may then overwrite the input before backward, so we must not rely on it either.
  const bool may_change = first.window > 1 || !call.histories.empty() ||
                          call.layout.has_padding() || !call.weights[0].requires_grad();
  const bool is_copied = call.input.scalar_type() != call.dtype ||
                         first.padded_features != first.features ||
                         !call.input.is_contiguous_or_false();
  at::DimVector plan{first.alignment, may_change || is_copied ? 1 : 0};
  for (const Level& level : levels) {
    plan.push_back(level.path == Path::Fused ? 0 : 1);
  }
  return plan;
}

/// Removes the padding from a saved input of level `depth`, or from a history or a gradient of it.
at::Tensor unpadded(const Call& call, std::size_t depth, const at::Tensor& steps) {
  const at::Tensor& weight = call.weights[depth * call.directions() * call.stages()];
  const std::int64_t features = fixed_size(weight, 1) / call.windows[depth];
  return !steps.defined() || steps.sym_size(2) == features ? steps : steps.narrow(2, 0, features);
}

/// A call as the autograd node holds it. A `Call` only refers to its lists, so this owns them.
class SavedCall {
 public:
  /// `results` are the tensors that forward returned for backward.
  static void save(AutogradContext& context, const Call& call, at::TensorList results) {
    // Where `results` has copies of the input and the histories, the caller's are not saved.
    const bool saves_copies = call.plan[kSavesInput] != 0;
    variable_list tensors{saves_copies ? at::Tensor() : call.input};
    const SequenceLayout& layout = call.layout;
    for (const auto* tensor : {&layout.lengths, &layout.resets, &layout.tokens, &layout.bounds}) {
      tensors.push_back(tensor->value_or(at::Tensor()));
    }
    std::vector<std::int64_t> numbers{layout.longest.value_or(-1)};
    for (const at::IntArrayRef list : {call.windows, call.reversed, call.plan}) {
      numbers.push_back(std::ssize(list));
      numbers.insert(numbers.end(), list.begin(), list.end());
    }
    const variable_list no_histories(call.histories.size());
    for (const at::TensorList list :
         {call.cells, saves_copies ? no_histories : call.histories, call.weights, call.biases,
          call.zoneout_masks, call.dropout_masks, results}) {
      numbers.push_back(std::ssize(list));
      tensors.insert(tensors.end(), list.begin(), list.end());
    }
    // Autograd refuses to save a tensor that was made in inference mode.
    for (at::Tensor& tensor : tensors) {
      tensor = tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
    }
    context.save_for_backward(std::move(tensors));
    context.saved_data["numbers"] = std::move(numbers);
    context.saved_data["options"] = std::make_tuple(
        &kind_named(call.kind) - kKinds.data(), call.gate_scale, call.dropout, call.dtype,
        call.rounds_cells, layout.batch_first, call.input.scalar_type());
  }

  explicit SavedCall(AutogradContext& context)
      : tensors_(context.get_saved_variables()),
        numbers_(context.saved_data["numbers"].toIntVector()) {
    const auto options = context.saved_data["options"].toTupleRef().elements().asArrayRef();
    call.kind = kKinds.at(options.at(0).toInt()).name;
    call.gate_scale = options.at(1).toDouble();
    call.dropout = options.at(2).toDouble();
    call.dtype = options.at(3).toScalarType();
    call.rounds_cells = options.at(4).toBool();
    call.layout.batch_first = options.at(5).toBool();
    input_type = options.at(6).toScalarType();
    const at::Tensor* tensor = &tensors_[1];
    SequenceLayout& layout = call.layout;
    for (auto* field : {&layout.lengths, &layout.resets, &layout.tokens, &layout.bounds}) {
      *field = if_defined(*tensor++);
    }
    layout.longest = numbers_[0] < 0 ? std::nullopt : std::optional(numbers_[0]);
    const std::int64_t* number = &numbers_[1];
    for (at::IntArrayRef* list : {&call.windows, &call.reversed, &call.plan}) {
      *list = at::IntArrayRef(number + 1, *number);
      number = list->end();
    }
    for (at::TensorList* list : {&call.cells, &call.histories, &call.weights, &call.biases,
                                 &call.zoneout_masks, &call.dropout_masks, &results}) {
      *list = at::TensorList(tensor, *number++);
      tensor = list->end();
    }
    call.input = tensors_[0];
    if (call.plan[kSavesInput] != 0) {
      use_saved_copies();
    }
  }

  Call call;
  at::TensorList results;
  at::ScalarType input_type{};

 private:
  void use_saved_copies() {
    const at::Tensor* copy = &results[call.windows.size() - 1];
    call.input = unpadded(call, 0, *copy++);
    auto history = tensors_.begin() + (call.histories.data() - tensors_.data());
    for (std::size_t layer = 0; !call.histories.empty() && layer < call.layers(); ++layer) {
      if (const std::size_t depth = layer / call.directions(); call.windows[depth] > 1) {
        *history++ = unpadded(call, depth, *copy++);
      }
    }
  }

  variable_list tensors_;
  std::vector<std::int64_t> numbers_;
};

/// Finds gradients that can be differentiated again, by running the composed path on the sources.
variable_list composed_grads(Call call, const variable_list& grads) {
  // The sources may be copies, so the node's own edges are what ties them to the graph.
  variable_list sources = call.sources();
  for (std::size_t edge = 0; edge < sources.size(); ++edge) {
    sources[edge] = sources[edge].variable_data();
    torch::autograd::impl::set_gradient_edge(sources[edge],
                                             torch::autograd::get_current_node()->next_edge(edge));
  }
  call.plan = {};
  call.returns_inputs = grads.size() > kLaterInputs;
  return recomputed_grads(sources, grads, [&](const variable_list& aliases) {
    return composed(call.with_sources(aliases));
  });
}

variable_list kernel_grads(const AutogradContext& context, const SavedCall& saved,
                           const variable_list& grads) {
  variable_list source_grads(saved.call.sources().size());
  at::DimVector wanted;
  for (std::int64_t edge = 0; edge < std::ssize(source_grads); ++edge) {
    if (context.needs_input_grad(edge)) {
      wanted.push_back(edge);
    }
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  variable_list found =
      backward(saved.call, c10::List<OptionalTensor>(c10::fmap(grads, if_defined)), saved.results,
               wanted, saved.input_type, is_unobserved());
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    source_grads[wanted[index]] = std::move(found[index]);
  }
  source_grads[0] = unpadded(saved.call, 0, source_grads[0]);
  return source_grads;
}

struct LevelsFunction : torch::autograd::Function<LevelsFunction> {
  /// Autograd finds the inputs in `sources`. It returns the first `count` of the operator's
  /// results.
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/,
                               const Call& call, std::size_t count) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list results = levels::forward(call);
    SavedCall::save(*context, call, at::TensorList(results).slice(kLaterInputs));
    // Backward runs on another thread, which must find the relay too.
    if (Relay* relay = CurrentRelay::get()) {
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
    const SavedCall saved(*context);
    grads.resize(std::min(grads.size(), kLaterInputs + saved.call.windows.size() - 1));
    for (std::size_t index = kLaterInputs; index < grads.size(); ++index) {
      grads[index] = unpadded(saved.call, 1 + index - kLaterInputs, grads[index]);
    }
    const auto relay = context->saved_data.find("relay");
    const CurrentRelay scope(relay == context->saved_data.end()
                                 ? nullptr
                                 : dynamic_cast<Relay*>(relay->second.toCapsule().get()));
    variable_list source_grads =
        at::GradMode::is_enabled() || std::ranges::any_of(grads, needs_composed_path)
            ? composed_grads(saved.call, grads)
            : kernel_grads(*context, saved, grads);
    // `call` and `count` have no gradient.
    source_grads.resize(source_grads.size() + 2);
    return source_grads;
  }
};

std::vector<at::Tensor> autograd_levels(const Call& call) {
  const variable_list sources = call.sources();
  if (std::ranges::any_of(sources, needs_composed_path) || !call.has_kernels()) {
    return composed(call);
  }
  if (!at::GradMode::is_enabled() || std::ranges::none_of(sources, &at::Tensor::requires_grad)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return forward(call);
  }
  // A graph that was traced for training has its plan, and expects all the results.
  if (call.trains()) {
    return LevelsFunction::apply(at::TensorList(sources), call, SIZE_MAX);
  }
  const at::DimVector plan = plan_training(call);
  Call planned = call;
  planned.plan = plan;
  const std::size_t later_inputs = call.returns_inputs ? call.windows.size() - 1 : 0;
  variable_list results =
      LevelsFunction::apply(at::TensorList(sources), planned, kLaterInputs + later_inputs);
  for (std::size_t index = kLaterInputs; index < results.size(); ++index) {
    results[index] = unpadded(call, 1 + index - kLaterInputs, results[index]);
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_levels", TORCH_FN(WithCall<autograd_levels>::kernel));
  library.impl("_levels_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchqrnn::ops::levels
