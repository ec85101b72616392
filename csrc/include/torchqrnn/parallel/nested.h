// How the wrappers call a module, and reach the tensors in its arguments and results.
#pragma once

#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/state.h>

#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace torchqrnn::parallel::detail {

using torch::nn::utils::rnn::PackedSequence;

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

/// A packed sequence of the same shape, on the device of `data`.
inline PackedSequence with_data(const PackedSequence& packed, const at::Tensor& data) {
  const auto moved = [&](const at::Tensor& order) {
    return order.defined() ? order.to(data.device()) : order;
  };
  return PackedSequence(data, packed.batch_sizes(), moved(packed.sorted_indices()),
                        moved(packed.unsorted_indices()));
}

/// Applies `function` to each defined tensor, in order. Types that it does not know are copied.
template <typename Value, typename Function>
std::decay_t<const Value> map_tensors(const Value& value, const Function& function) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    return value.defined() ? function(value) : value;
  } else if constexpr (std::is_same_v<Value, PackedSequence>) {
    return with_data(value, function(value.data()));
  } else if constexpr (std::is_same_v<Value, QRNNState>) {
    return value.map(function);
  } else if constexpr (kIs<Value, std::optional>) {
    return value ? Value(map_tensors(*value, function)) : value;
  } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
    return std::apply([&](const auto&... parts) { return Value{map_tensors(parts, function)...}; },
                      value);
  } else if constexpr (kIs<Value, std::vector>) {
    Value mapped;
    mapped.reserve(value.size());
    for (const auto& entry : value) {
      mapped.push_back(map_tensors(entry, function));
    }
    return mapped;
  } else {
    return value;
  }
}

template <typename Value>
std::vector<at::Tensor> tensors_in(const Value& value) {
  std::vector<at::Tensor> found;
  map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

}  // namespace torchqrnn::parallel::detail
