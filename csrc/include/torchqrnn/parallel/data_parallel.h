#pragma once

#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/parallel/shards.h>

#include <type_traits>

namespace torchqrnn::parallel {
namespace detail {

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

}  // namespace detail

/// Runs a cloneable module on a share of the batch per device, and joins the results.
///
/// The arguments are those of `forward`, `forward_with_packed_input`, `stream` or
/// `forward_with_history`; tuples, optionals and `QRNNState` are split part by part. The input and
/// resets are split on their batch dimension, states on dimension 1 and lengths by sequence.
template <typename Holder, typename Input, typename... Rest>
auto data_parallel(const Holder& module, const DataParallelOptions& options, const Input& input,
                   const Rest&... rest) {
  using Module = std::remove_cvref_t<decltype(*module)>;
  std::shared_ptr<Module> pointer;
  if constexpr (requires { module.ptr(); }) {
    pointer = module.ptr();
  } else {
    pointer = module;
  }
  const detail::Shards shards(pointer, options, input);

  // All are cut before any thread starts, so that a refused argument changes nothing.
  constexpr std::size_t kSequences = std::is_same_v<Module, QRNNDecoderImpl> ? 2 : 1;
  std::vector<std::tuple<Input, Rest...>> arguments;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    [&]<std::size_t... Position>(std::index_sequence<Position...>) {
      arguments.emplace_back(shards.piece(input, shard, true),
                             shards.piece(rest, shard, Position + 1 < kSequences)...);
    }(std::index_sequence_for<Rest...>());
  }

  using Result = decltype(detail::call(*pointer, input, rest...));
  std::vector<std::optional<Result>> slots(shards.size());
  shards.run(
      [&](torch::nn::Module& replica, std::size_t shard) {
        slots[shard] = std::apply(
            [&](const auto&... values) {
              return detail::call(dynamic_cast<Module&>(replica), values...);
            },
            arguments[shard]);
      },
      (std::is_same_v<Rest, QRNNState> || ...));
  std::vector<Result> results;
  results.reserve(slots.size());
  for (std::optional<Result>& slot : slots) {
    results.push_back(std::move(slot).value());
  }
  return shards.join(results, true);
}

}  // namespace torchqrnn::parallel
