#pragma once

#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/parallel/shards.h>

namespace torchqrnn::parallel {

/// Runs a cloneable module on a share of the batch per device, and joins the results.
///
/// The arguments are those of `forward`, `forward_with_packed_input`, `stream` or
/// `forward_with_history`. docs/multi_gpu.md has the rule by which they are split.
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
  using Result = decltype(detail::call(*pointer, input, rest...));
  std::optional<Result> joined;
  detail::Shards shards(pointer, options, input);
  shards.settle([&] {
    // All are cut before any thread starts, so that a refused argument changes nothing.
    std::vector<std::tuple<Input, std::decay_t<const Rest>...>> arguments;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      [&]<std::size_t... Position>(std::index_sequence<Position...>) {
        arguments.emplace_back(shards.piece(input, shard, 0),
                               shards.piece(rest, shard, Position + 1)...);
      }(std::index_sequence_for<Rest...>());
    }
    std::vector<std::optional<Result>> results(shards.size());
    shards.run(
        [&](torch::nn::Module& replica, std::size_t shard) {
          results[shard] = std::apply(
              [&](const auto&... values) {
                return detail::call(dynamic_cast<Module&>(replica), values...);
              },
              arguments[shard]);
        },
        (std::is_same_v<Rest, QRNNState> || ...));
    joined = shards.join(c10::fmap(results, [](const auto& result) { return result.value(); }));
  });
  return std::move(joined).value();
}

}  // namespace torchqrnn::parallel
