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
  using Arguments = std::tuple<Input, std::decay_t<const Rest>...>;
  const detail::Splitter splitter(pointer, options, input);
  const auto pieces = [&]<std::size_t... Position>(const detail::Shard& shard,
                                                   std::index_sequence<Position...>) {
    return Arguments(splitter.piece(input, shard, 0), splitter.piece(rest, shard, Position + 1)...);
  };
  detail::Call call{
      .cut = [&](const detail::Shard& shard) -> detail::Call::Task {
        return
            [own = pieces(shard, std::index_sequence_for<Rest...>())](torch::nn::Module& replica) {
              return std::any(std::apply(
                  [&](const auto&... values) {
                    return detail::call(dynamic_cast<Module&>(replica), values...);
                  },
                  own));
            };
      },
      .join =
          [](detail::Joiner& joiner, const std::vector<std::any>& results) {
            return std::any(joiner.join(c10::fmap(
                results, [](const std::any& result) { return std::any_cast<Result>(result); })));
          },
      .tensors_of =
          [](const std::any& result) {
            return detail::tensors_in(std::any_cast<const Result&>(result));
          },
      .has_explicit_state = (std::is_same_v<Rest, QRNNState> || ...),
      .kind = typeid(Arguments).name()};
  call.describe(input);
  (call.describe(rest), ...);
  return std::any_cast<Result>(detail::run(call, splitter, options));
}

}  // namespace torchqrnn::parallel
