// Runs a module on a share of the batch per device. docs/multi_gpu.md has the rules.
#pragma once

#include <ATen/core/functional.h>
#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torchqrnn/parallel/nested.h>

#include <functional>

namespace torchqrnn::parallel {

/// Where an argument has its batch: a dimension, `std::nullopt` to give it whole to each replica,
/// or a list with one of these for each part of a tuple or a vector.
struct InputDim {
  InputDim(std::int64_t dim) : dim(dim) {}
  InputDim(std::nullopt_t /*whole*/) {}
  InputDim(std::initializer_list<InputDim> parts) : parts(parts) {}

  std::optional<std::int64_t> dim;
  std::vector<InputDim> parts;
};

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
  /// An entry for each later argument in order, up to the last that holds a tensor or a vector.
  TORCH_ARG(std::vector<InputDim>, input_dims);
  /// Where the results have their batch. Scalar tensors need no entry, and are stacked.
  TORCH_ARG(OutputDims, output_dims);
};

namespace detail {

/// One call's batch, cut into consecutive shards. The templates walk the containers of arguments
/// and results, and data_parallel.cpp handles the tensors that they find.
class Shards {
 public:
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const at::Tensor& input);
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const PackedSequence& input);

  std::size_t count() const { return bounds_.size() - 1; }

  /// A shard's part of the argument at this position, on the shard's device.
  template <typename Value>
  std::decay_t<const Value> piece(const Value& value, std::size_t position,
                                  std::size_t shard) const {
    return cut(value, {position, shard, statement(position)});
  }

  /// Calls `work(replica, shard)` for all shards at once, in the caller's grad mode, autocast state
  /// and streams. Gradients flow from the replicas to the module.
  void run(const std::function<void(torch::nn::Module&, std::size_t)>& work) const;

  template <typename Value>
  Value join_results(const std::vector<Value>& results) {
    Value joined = join(results);
    check_output_dims_count();
    return joined;
  }

 private:
  /// A part of an argument, on its way to a shard.
  struct Request {
    std::size_t position;
    std::size_t shard;
    const InputDim* stated;  ///< Null if the caller has said nothing of it.

    /// The same for an entry of a container of this size.
    Request entry(std::size_t index, std::size_t size) const;
  };

  template <typename Value>
  std::decay_t<const Value> cut(const Value& value, const Request& request) const {
    if constexpr (std::is_same_v<Value, at::Tensor> || std::is_same_v<Value, PackedSequence> ||
                  std::is_same_v<Value, QRNNState>) {
      return cut_leaf(value, request);
    } else if constexpr (kIs<Value, std::optional>) {
      return value ? Value(cut(*value, request)) : value;
    } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
      return [&]<std::size_t... Part>(std::index_sequence<Part...>) {
        return Value{cut(std::get<Part>(value), request.entry(Part, sizeof...(Part)))...};
      }(std::make_index_sequence<std::tuple_size_v<Value>>());
    } else if constexpr (kIs<Value, std::vector>) {
      if (has_an_entry_per_sequence(value.size(), !tensors_in(value).empty(), request)) {
        return map_tensors(
            Value(value.begin() + bounds_[request.shard],
                  value.begin() + bounds_[request.shard + 1]),
            [&](const at::Tensor& tensor) { return tensor.to(devices_[request.shard]); });
      }
      Value entries;
      entries.reserve(value.size());
      for (const typename Value::value_type& entry : value) {
        entries.push_back(cut(entry, request.entry(entries.size(), value.size())));
      }
      return entries;
    } else {
      return value;
    }
  }

  template <typename Value>
  Value join(const std::vector<Value>& pieces) {
    const auto join_each = [&](const auto& pick) { return join(c10::fmap(pieces, pick)); };
    const auto shared = [&](const auto& pick) {
      return shared_size(
          c10::fmap(pieces, [&](const Value& own) -> std::size_t { return pick(own); }));
    };
    if constexpr (std::is_same_v<Value, at::Tensor> || std::is_same_v<Value, PackedSequence> ||
                  std::is_same_v<Value, QRNNState>) {
      return join_leaves(pieces);
    } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
      return [&]<std::size_t... Part>(std::index_sequence<Part...>) {
        return Value{join_each([](const Value& parts) { return std::get<Part>(parts); })...};
      }(std::make_index_sequence<std::tuple_size_v<Value>>());
    } else if constexpr (kIs<Value, std::optional>) {
      return shared([](const Value& value) { return value.has_value(); }) > 0
                 ? Value(join_each([](const Value& value) { return *value; }))
                 : std::nullopt;
    } else if constexpr (kIs<Value, std::vector>) {
      const std::size_t size = shared([](const Value& list) { return list.size(); });
      Value joined;
      joined.reserve(size);
      for (std::size_t index = 0; index < size; ++index) {
        joined.push_back(join_each([&](const Value& list) { return list[index]; }));
      }
      return joined;
    } else {
      TORCH_CHECK_VALUE(count() == 1, "data_parallel cannot join a result of type ",
                        c10::demangle_type<Value>(),
                        ". Return a tensor, and name its batch in output_dims.");
      return pieces[0];
    }
  }

  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options);

  const InputDim* statement(std::size_t position) const;
  bool is_whole(const Request& request) const;
  bool has_an_entry_per_sequence(std::size_t size, bool holds_tensors,
                                 const Request& request) const;
  at::Tensor cut_tensor(const at::Tensor& tensor, std::int64_t dim, const Request& request) const;
  at::Tensor cut_leaf(const at::Tensor& tensor, const Request& request) const;
  QRNNState cut_leaf(const QRNNState& state, const Request& request) const;
  PackedSequence cut_leaf(const PackedSequence& packed, const Request& request) const;

  static std::size_t shared_size(const std::vector<std::size_t>& sizes);
  at::Tensor join_tensors(const std::vector<at::Tensor>& pieces, std::optional<std::int64_t> dim);
  at::Tensor join_leaves(const std::vector<at::Tensor>& pieces);
  QRNNState join_leaves(const std::vector<QRNNState>& pieces);
  PackedSequence join_leaves(const std::vector<PackedSequence>& pieces);
  void check_output_dims_count() const;

  std::shared_ptr<torch::nn::Module> module_;
  const DataParallelOptions& options_;
  std::vector<at::Device> devices_;
  bool is_bare_ = false;
  std::optional<std::int64_t> batch_dim_;   ///< Of the first argument.
  std::vector<std::int64_t> bounds_{0, 0};  ///< Where each shard begins, and the last one ends.
  std::optional<PackedSequence> packed_input_;
  std::size_t joined_tensors_ = 0;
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
  detail::Shards shards(pointer, options, input);

  // All are cut before any replica runs, so that a refused argument changes nothing.
  std::vector<std::tuple<Input, std::decay_t<const Rest>...>> arguments;
  for (std::size_t shard = 0; shard < shards.count(); ++shard) {
    [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      arguments.emplace_back(shards.piece(input, 0, shard),
                             shards.piece(rest, Index + 1, shard)...);
    }(std::index_sequence_for<Rest...>());
  }

  std::vector<std::optional<decltype(detail::call(*pointer, input, rest...))>> results(
      shards.count());
  shards.run([&](torch::nn::Module& replica, std::size_t shard) {
    results[shard] = std::apply(
        [&](const auto&... own) { return detail::call(dynamic_cast<Module&>(replica), own...); },
        arguments[shard]);
  });
  return shards.join_results(results).value();
}

}  // namespace torchqrnn::parallel
