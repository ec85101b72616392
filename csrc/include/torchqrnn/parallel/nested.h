// How the wrappers call a module, and reach the tensors in its arguments and results.
#pragma once

#include <torchqrnn/nn/module.h>

namespace torchqrnn::parallel::detail {

template <typename Value, template <typename...> typename Template>
inline constexpr bool kIs = false;

template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

/// Picks the method that takes these arguments.
template <typename Module, typename Input, typename... Rest>
auto call(Module& module, const Input& input, const Rest&... rest) {
  if constexpr (requires { module.forward(input, rest...); }) {
    return module.forward(input, rest...);
  } else if constexpr (std::is_same_v<Input, PackedSequence>) {
    return module.forward_with_packed_input(input, rest...);
  } else if constexpr (requires { module.stream(input, rest...); }) {
    return module.stream(input, rest...);
  } else {
    return module.forward_with_history(input, rest...);
  }
}

/// Returns a packed sequence of the same shape, on the device of `data`.
inline PackedSequence with_data(const PackedSequence& packed, const at::Tensor& data) {
  const auto moved = [&](const at::Tensor& order) {
    return order.defined() ? order.to(data.device()) : order;
  };
  return PackedSequence(data, packed.batch_sizes(), moved(packed.sorted_indices()),
                        moved(packed.unsorted_indices()));
}

/// One tensor of an argument or a result, with what its owner knows of the batch.
struct Leaf {
  at::Tensor data;           ///< It may be undefined.
  at::Tensor batch_sizes{};  ///< Only a PackedSequence has this, and perhaps the next.
  at::Tensor sorted_indices{};
  bool is_state = false;  ///< True for a part of a QRNNState, whose batch is in dimension 1.
};

/// Rebuilds a value with `on_leaf(leaf)` in the place of each tensor, in order. It looks into
/// tuples, pairs, optionals that have a value, and vectors if asked. All else goes through
/// `on_other`.
template <bool IntoVectors = true, typename Value, typename OnLeaf, typename OnOther>
std::decay_t<const Value> map_leaves(const Value& value, const OnLeaf& on_leaf,
                                     const OnOther& on_other) {
  const auto map = [&](const auto& part) {
    return map_leaves<IntoVectors>(part, on_leaf, on_other);
  };
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    return on_leaf(Leaf{value}).data;
  } else if constexpr (std::is_same_v<Value, PackedSequence>) {
    const Leaf leaf = on_leaf(Leaf{value.data(), value.batch_sizes(), value.sorted_indices()});
    return with_data(PackedSequence(leaf.data, leaf.batch_sizes, leaf.sorted_indices), leaf.data);
  } else if constexpr (std::is_same_v<Value, QRNNState>) {
    return {on_leaf(Leaf{.data = value.cell, .is_state = true}).data,
            on_leaf(Leaf{.data = value.history, .is_state = true}).data};
  } else if constexpr (kIs<Value, std::optional>) {
    return value ? Value(map(*value)) : on_other(value);
  } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
    return std::apply([&](const auto&... parts) { return Value{map(parts)...}; }, value);
  } else if constexpr (IntoVectors && kIs<Value, std::vector>) {
    return c10::fmap(value, map);
  } else {
    return on_other(value);
  }
}

/// Applies `function` to each defined tensor, in order. Types that it does not know are copied.
template <typename Value, typename Function>
std::decay_t<const Value> map_tensors(const Value& value, const Function& function) {
  const auto on_leaf = [&](Leaf leaf) {
    leaf.data = leaf.data.defined() ? function(leaf.data) : leaf.data;
    return leaf;
  };
  return map_leaves(value, on_leaf, std::identity());
}

template <typename Value>
std::vector<at::Tensor> tensors_in(const Value& value) {
  std::vector<at::Tensor> found;
  map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

}  // namespace torchqrnn::parallel::detail
