// Calls the pair, and checks its arguments. A stack has already checked what its caller passed, in
// that caller's words. These checks protect the kernels from anyone who calls the operators.
#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {
namespace {

void check_counts(const Call& call, const Kind& kind) {
  const std::size_t depth = call.windows.size();
  const std::size_t layers = call.layers();
  TORCH_CHECK(depth > 0 && (layers == depth || layers == 2 * depth) &&
                  call.weights.size() == layers * kind.stages,
              "each window must have one layer or two, and each layer a weight for each stage");
  const auto check_optional = [](const char* name, std::size_t count, std::size_t expected) {
    TORCH_CHECK(count == 0 || count == expected, name, " must have no entry or ", expected,
                ", got ", count);
  };
  check_optional("cells", call.cells.size(), kind.stages);
  check_optional("histories", call.histories.size(),
                 layers - call.directions() * std::ranges::count(call.windows, 1));
  check_optional("biases", call.biases.size(), call.bias_terms() == 2 ? 2 * layers : layers);
  check_optional("zoneout_masks", call.zoneout_masks.size(), call.weights.size());
  check_optional("dropout_masks", call.dropout_masks.size(), depth - 1);
  check_optional("plan", call.plan.size(), kSavesGateMatrix + depth);
}

void check_mask(const Call& call, at::TensorList masks, std::size_t index, std::int64_t units) {
  const at::Tensor& input = call.input;
  if (!masks.empty()) {
    check_tensor("a mask", masks[index], {input.sym_size(0), input.sym_size(1), units}, at::kBool,
                 input);
  }
}

void check_layer(const Call& call, const Shape& shape, std::size_t layer) {
  const at::Tensor& input = call.input;
  const int stages = shape.kind->stages;
  check_operand("weight", call.weights[layer * stages],
                {shape.gate_rows(), shape.window * shape.features}, input);
  if (shape.has_two_stages()) {
    check_operand("weight_hh", call.weights[layer * stages + 1],
                  {shape.rows_of(1), kCellTaps * shape.units[0]}, input);
  }
  const std::array<c10::SymInt, 2> per_sequence{call.layout.sequences(input), shape.gate_rows()};
  for (const at::Tensor& bias : call.biases_of(layer)) {
    check_operand("bias", bias,
                  c10::SymIntArrayRef(per_sequence).slice(call.has_bias_per_sequence() ? 0 : 1),
                  input);
  }
  check_operand("history", call.history_of(layer),
                {shape.window - 1, call.layout.sequences(input), shape.features}, input);
  for (int stage = 0; stage < stages; ++stage) {
    check_mask(call, call.zoneout_masks, layer * stages + stage,
               shape.kind->rules[stage].cells(shape.units[stage]));
  }
}

}  // namespace

PerLevel<Shape> checked_shapes(const Call& call) {
  const Kind& kind = kind_named(call.kind);
  const at::Tensor& input = call.input;
  check_counts(call, kind);
  check_probability("gate_scale", call.gate_scale);
  check_probability("dropout", call.dropout);
  check_floating("the GEMMs", call.dtype);
  const PerStage<std::int64_t> units = kind.units(call.weights, call.windows[0]);
  std::int64_t features = fixed_size(call.weights[0], 1) / call.windows[0];
  check_sequence("input", input, features);
  call.layout.check(input);
  for (std::size_t stage = 0; stage < call.cells.size(); ++stage) {
    check_tensor("cells", call.cells[stage],
                 {std::ssize(call.reversed), call.layout.sequences(input), units[stage]},
                 at::toOpMathType(call.dtype), input);
  }

  PerLevel<Shape> shapes;
  const int directions = static_cast<int>(call.directions());
  for (std::size_t depth = 0; depth < call.windows.size(); ++depth) {
    const std::size_t first = depth * directions;
    const at::TensorList weights = call.weights.slice(first * kind.stages);
    TORCH_CHECK(kind.units(weights, call.windows[depth]) == units,
                "levels must have the same units");
    const bool is_cast = weights[0].scalar_type() != call.dtype;
    const Shape& shape = shapes.emplace_back(Shape{
        call.layout, &kind, call.gate_scale, first, directions,
        PerDirection<bool>{call.reversed[first] != 0, call.reversed[first + directions - 1] != 0},
        call.windows[depth], features, units, call.dtype,
        is_cast ? at::toOpMathType(call.dtype) : call.dtype});
    if (depth > 0) {
      check_mask(call, call.dropout_masks, depth - 1, features);
    }
    for (int direction = 0; direction < directions; ++direction) {
      check_layer(call, shape, shape.layer(direction));
    }
    features = directions * shape.width();
  }
  return shapes;
}

bool Call::has_kernels() const {
  const auto is_empty = [](const at::Tensor& tensor) {
    return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0));
  };
  return !is_empty(input) && std::ranges::none_of(weights, is_empty) && !has_bias_per_sequence();
}

at::Tensor Call::history_of(std::size_t layer) const {
  const std::size_t depth = layer / directions();
  if (histories.empty() || windows[depth] == 1) {
    return {};
  }
  return histories[layer - directions() * std::ranges::count(windows.slice(0, depth), 1)];
}

std::vector<at::Tensor> Call::sources() const {
  std::vector<at::Tensor> all{input};
  for (const at::TensorList list : {cells, histories, weights, biases}) {
    all.insert(all.end(), list.begin(), list.end());
  }
  return all;
}

Call Call::with_sources(at::TensorList sources) const {
  Call call = *this;
  call.input = sources[0];
  const at::Tensor* next = sources.begin() + 1;
  for (at::TensorList* list : {&call.cells, &call.histories, &call.weights, &call.biases}) {
    *list = {next, list->size()};
    next = list->end();
  }
  return call;
}

bool needs_composed_path(const at::Tensor& tensor) {
  return tensor.defined() &&
         (is_transformed({tensor}) || tensor.key_set().has(c10::DispatchKey::Batched) ||
          (tensor.key_set().has(c10::DispatchKey::Python) && !is_being_traced()));
}

std::vector<at::Tensor> forward(const Call& call) {
  if (!call.quantized.empty()) {
    const bool has_kernel = std::ranges::all_of(call.quantized, &QuantizedLinear::has_kernel) &&
                            std::ranges::all_of(call.sources(), holds_its_values) &&
                            call.zoneout_masks.empty() && CurrentRelay::get() == nullptr;
    return has_kernel ? forward_kernel(call) : composed(call);
  }
  // The dispatcher takes no keys from an optional list, so it would miss such a tensor there.
  for (const at::TensorList list : {call.cells, call.histories, call.weights, call.biases,
                                    call.zoneout_masks, call.dropout_masks}) {
    if (std::ranges::any_of(list, needs_composed_path)) {
      return composed(call);
    }
  }
  return WithCall<forward>::call("torchqrnn::_levels", call);
}

std::vector<at::Tensor> backward(const Call& call, const c10::List<OptionalTensor>& grads,
                                 at::TensorList saved, at::IntArrayRef wanted,
                                 at::ScalarType input_type, bool may_share) {
  return WithCall<backward>::call("torchqrnn::_levels_backward", call, grads, saved, wanted,
                                  input_type, may_share);
}

at::Tensor dropped(const Call& call, std::size_t depth, const at::Tensor& steps) {
  // Despite its name, this operator only multiplies by a mask and a scale, in one kernel.
  return depth > 0 && !call.dropout_masks.empty()
             ? at::native_dropout_backward(steps, call.dropout_masks[depth - 1],
                                           dropout_scale(call.dropout))
             : steps;
}

}  // namespace torchqrnn::ops::levels
