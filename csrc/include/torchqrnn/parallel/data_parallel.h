// Runs a module on a share of the batch per device. docs/multi_gpu.md has the rules.
#pragma once

#include <torchqrnn/parallel/nested.h>

namespace torchqrnn::parallel {

/// One dimension for all results, or one for each of their tensors in order: `0` or `{0, 1, 1}`.
/// A `QRNNState` counts as two, and a `PackedSequence` as one.
struct OutputDims {
  OutputDims() = default;
  OutputDims(std::int64_t dim) : dims{dim} {}
  OutputDims(std::initializer_list<std::int64_t> dims) : dims(dims) {}

  std::vector<std::int64_t> dims;
};

/// A bare recurrent layer, ours or LibTorch's, needs none of the last three.
struct DataParallelOptions {
  /// By default every GPU if the module is on one, else its own device.
  TORCH_ARG(std::vector<at::Device>, devices);
  /// By default the first of `devices`.
  TORCH_ARG(std::optional<at::Device>, output_device);
  /// Whether the first argument has its batch in dimension 0 rather than 1.
  TORCH_ARG(std::optional<bool>, batch_first);
  /// For each later argument, the dimension of its batch, or `std::nullopt` to give it whole to
  /// each replica. A vector's dimension 0 is its entries.
  TORCH_ARG(std::vector<std::optional<std::int64_t>>, input_dims);
  /// Where the results have their batch. Scalar tensors need no entry, and are stacked.
  TORCH_ARG(OutputDims, output_dims);
};

namespace detail {

/// A batch, cut into consecutive shards. Python's DataParallel uses this too. Each `name` is that
/// of the argument or result, for errors.
struct Split {
  std::vector<std::int64_t> bounds{0, 0};  ///< Where each shard begins, and the last one ends.
  Leaf input{};                            ///< A packed result must be packed as this is.

  std::size_t count() const { return bounds.size() - 1; }
  Leaf cut(const Leaf& leaf, std::int64_t dim, std::size_t shard, std::string_view name) const;
  Leaf join(const std::vector<Leaf>& pieces, std::optional<std::int64_t> dim,
            std::string_view name) const;
};

/// One call. The templates walk its arguments and results, and data_parallel.cpp does the rest.
class Shards : public Split {
 public:
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const Leaf& first);

  /// Returns a shard's part of the argument at this position, on the shard's device.
  template <typename Value>
  std::decay_t<const Value> argument(const Value& value, std::size_t position,
                                     std::size_t shard) const {
    const auto on_other = [&]<typename Part>(const Part& part) -> std::decay_t<const Part> {
      if constexpr (kIs<Part, std::vector>) {
        if (is_cut_by_entry(part.size(), !tensors_in(part).empty(), position)) {
          return map_tensors(Part(part.begin() + bounds[shard], part.begin() + bounds[shard + 1]),
                             [&](const at::Tensor& tensor) { return tensor.to(devices_[shard]); });
        }
        return c10::fmap(part, [&](const auto& entry) { return argument(entry, position, shard); });
      }
      return part;
    };
    const auto on_leaf = [&](const Leaf& leaf) { return cut_leaf(leaf, position, shard); };
    return map_leaves</*IntoVectors=*/false>(value, on_leaf, on_other);
  }

  /// Calls `work(replica, shard)` for all shards at once, in the caller's grad mode, autocast state
  /// and streams. Gradients flow from the replicas to the module.
  void run(const std::function<void(torch::nn::Module&, std::size_t)>& work) const;

  template <typename Value>
  Value result(const std::vector<std::optional<Value>>& results) const {
    const auto check_other = [&]<typename Part>(const Part& part) {
      TORCH_CHECK_VALUE((kIs<Part, std::optional> || count() == 1),
                        "data_parallel cannot join a result of type ", c10::demangle_type<Part>(),
                        ". Return a tensor, and name its batch in output_dims.");
      return part;
    };
    std::vector<std::vector<Leaf>> leaves(count());
    for (std::size_t shard = 0; shard < count(); ++shard) {
      const auto collect = [&](const Leaf& leaf) { return leaves[shard].emplace_back(leaf); };
      map_leaves(*results[shard], collect, check_other);
    }
    const std::vector<Leaf> joined = join_leaves(leaves);
    auto next = joined.begin();
    return map_leaves(*results[0], [&](const Leaf& /*piece*/) { return *next++; }, check_other);
  }

 private:
  std::optional<std::int64_t> stated_dim(std::size_t position) const;
  bool is_cut_by_entry(std::size_t size, bool holds_tensors, std::size_t position) const;
  Leaf cut_leaf(Leaf leaf, std::size_t position, std::size_t shard) const;
  std::vector<Leaf> join_leaves(const std::vector<std::vector<Leaf>>& of_shards) const;

  std::shared_ptr<torch::nn::Module> module_;
  const DataParallelOptions& options_;
  std::vector<at::Device> devices_;
  std::optional<std::int64_t> layer_dim_;  ///< Where a bare layer's input has its batch.
  std::int64_t batch_dim_;                 ///< Where the first argument has it.
};

}  // namespace detail

/// Runs a cloneable module once on a share of the batch per device, and joins the results.
///
/// The arguments are those of `forward`, `forward_with_packed_input`, `stream` or
/// `forward_with_history`. A call is refused if `options` do not say where they have their batch.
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
  detail::Leaf first;
  detail::map_leaves(
      input, [&](const detail::Leaf& leaf) { return first = leaf; }, std::identity());
  const detail::Shards shards(pointer, options, first);
  // All are cut before any replica runs, so that a refused argument changes nothing.
  std::vector<std::tuple<Input, std::decay_t<const Rest>...>> arguments;
  for (std::size_t shard = 0; shard < shards.count(); ++shard) {
    [&]<std::size_t... Position>(std::index_sequence<0, Position...>) {
      arguments.emplace_back(shards.argument(input, 0, shard),
                             shards.argument(rest, Position, shard)...);
    }(std::index_sequence_for<Input, Rest...>());
  }
  using Result = decltype(detail::call(*pointer, input, rest...));
  std::vector<std::optional<Result>> results(shards.count());
  shards.run([&](torch::nn::Module& replica, std::size_t shard) {
    auto& typed = dynamic_cast<Module&>(replica);
    const auto call = [&](const auto&... parts) { return detail::call(typed, parts...); };
    results[shard] = std::apply(call, arguments[shard]);
  });
  return shards.result(results);
}

}  // namespace torchqrnn::parallel
