// How `data_parallel` cuts arguments by batch and joins results.
#pragma once

#include <ATen/core/functional.h>
#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torchqrnn/parallel/nested.h>

#include <any>
#include <functional>
#include <map>

namespace torchqrnn::parallel {

/// One dimension for all results, or one for each of their tensors in order: `0` or `{0, 1, 1}`.
/// A `QRNNState` counts as two, and a `PackedSequence` as one.
struct OutputDims {
  OutputDims() = default;
  OutputDims(std::int64_t dim) : dims{dim} {}
  OutputDims(std::initializer_list<std::int64_t> dims) : dims(dims) {}

  std::vector<std::int64_t> dims;
};

struct DataParallelOptions {
  /// By default every GPU if the module is on one, else its own device.
  TORCH_ARG(std::vector<at::Device>, devices);
  /// By default the first of `devices`.
  TORCH_ARG(std::optional<at::Device>, output_device);
  /// By default that of the first recurrent module inside.
  TORCH_ARG(std::optional<bool>, batch_first);
  /// Where the results have their batch. By default a probe finds it.
  TORCH_ARG(OutputDims, output_dims);
};

namespace detail {

using Sizes = std::vector<std::int64_t>;

/// The sequences that one run gets.
struct Shard {
  Sizes rows;  ///< Consecutive, unless they are for a probe.
  at::Device device;
  bool is_for_probe = false;
};

/// Cuts one call's arguments.
class Splitter {
 public:
  Splitter(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
           const at::Tensor& input);
  Splitter(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
           const PackedSequence& input);

  /// `position` counts the arguments from 0.
  template <typename Value>
  std::decay_t<const Value> piece(const Value& value, const Shard& shard,
                                  std::size_t position) const {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      return tensor_piece(value, shard, position, known_dim(value, position));
    } else if constexpr (std::is_same_v<Value, PackedSequence>) {
      return packed_piece(value, shard);
    } else if constexpr (std::is_same_v<Value, QRNNState>) {
      return value.map([&](const auto& part) { return tensor_piece(part, shard, position, 1); });
    } else if constexpr (kIs<Value, std::optional>) {
      return value ? Value(piece(*value, shard, position)) : value;
    } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
      return std::apply(
          [&](const auto&... parts) { return Value{piece(parts, shard, position)...}; }, value);
    } else if constexpr (kIs<Value, std::vector>) {
      if (!is_whole(shard) && is_per_sequence(std::ssize(value), tensors_in(value), position)) {
        return map_tensors(
            c10::fmap(shard.rows,
                      [&](std::int64_t row) -> typename Value::value_type { return value[row]; }),
            [&](const at::Tensor& tensor) { return placed(tensor, shard); });
      }
      return c10::fmap(value, [&](const auto& entry) { return piece(entry, shard, position); });
    } else {
      return value;
    }
  }

  std::shared_ptr<torch::nn::Module> module;
  bool batch_first;
  bool is_bare;  ///< The module is one whose layouts are known.
  bool is_batched = true;
  std::int64_t batch = 1;
  at::Tensor by_row;  ///< Tells the sequences apart, in dimension 0.
  std::optional<PackedSequence> packed_input;

 private:
  Splitter(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options);

  bool is_whole(const Shard& shard) const;
  std::optional<std::int64_t> known_dim(const at::Tensor& tensor, std::size_t position) const;
  bool is_per_sequence(std::int64_t entries, at::TensorList tensors, std::size_t position) const;
  static at::Tensor placed(const at::Tensor& tensor, const Shard& shard);
  at::Tensor tensor_piece(const at::Tensor& tensor, const Shard& shard, std::size_t position,
                          std::optional<std::int64_t> known) const;
  PackedSequence packed_piece(const PackedSequence& packed, const Shard& shard) const;
};

/// Where each tensor of a result has its batch, by its place among them and its rank.
using Dims = std::map<std::pair<std::size_t, std::int64_t>, std::int64_t>;

/// Joins the results of one run, and notes in `found` where they have their batch.
struct Joiner {
  template <typename Value>
  Value join(const std::vector<Value>& pieces) {
    const auto join_each = [&](const auto& pick) { return join(c10::fmap(pieces, pick)); };
    if constexpr (std::is_same_v<Value, at::Tensor> || std::is_same_v<Value, PackedSequence>) {
      return join_leaves(pieces);
    } else if constexpr (std::is_same_v<Value, QRNNState>) {
      return {join_each([](const Value& state) { return state.cell; }),
              join_each([](const Value& state) { return state.history; })};
    } else if constexpr (kIs<Value, std::tuple> || kIs<Value, std::pair>) {
      return [&]<std::size_t... Part>(std::index_sequence<Part...>) {
        return Value{join_each([](const Value& parts) { return std::get<Part>(parts); })...};
      }(std::make_index_sequence<std::tuple_size_v<Value>>());
    } else if constexpr (kIs<Value, std::optional>) {
      return join_each([](const Value& value) { return value.has_value(); })
                 ? Value(join_each([](const Value& value) { return *value; }))
                 : std::nullopt;
    } else if constexpr (kIs<Value, std::vector>) {
      Value joined;
      const std::size_t count = join_each([](const Value& list) { return list.size(); });
      for (std::size_t index = 0; index < count; ++index) {
        joined.push_back(join_each([&](const Value& list) { return list[index]; }));
      }
      return joined;
    } else {
      TORCH_CHECK(std::ranges::count(pieces, pieces[0]) == std::ssize(pieces),
                  "A result that is no tensor, or a vector's size, differs between shards. Return "
                  "a tensor with a batch dimension, which output_dims can name.");
      return pieces[0];
    }
  }

  at::Tensor join_leaves(const std::vector<at::Tensor>& pieces);
  PackedSequence join_leaves(const std::vector<PackedSequence>& pieces);

  const Splitter& splitter;
  Sizes sizes;
  at::Device device;
  Sizes stated;
  Dims probed{};
  bool is_for_probe = false;

  Dims found{};
  std::size_t leaves = 0;
  bool sizes_coincide = false;  ///< A tensor has a shard's size in more than one dimension.
};

/// A call of `data_parallel`, without its types.
struct Call {
  using Task = std::function<std::any(torch::nn::Module&)>;

  std::function<Task(const Shard&)> cut;
  std::any (*join)(Joiner&, const std::vector<std::any>&);
  std::vector<at::Tensor> (*tensors_of)(const std::any&);
  bool has_explicit_state;
  std::string kind;  ///< The arguments' types, ranks and flags. Calls of one kind share a probe.
  std::string settings{};  ///< What else may choose a layout, and can change at every call.

  template <typename Value>
  void describe(const Value& argument) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      kind += c10::str(' ', argument.defined() ? argument.dim() : -1);
    } else if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      (std::is_same_v<Value, bool> ? kind : settings) +=
          c10::str(' ', static_cast<std::int64_t>(argument));
    } else if constexpr (std::is_same_v<Value, std::string>) {
      settings += ' ' + argument;
    }
  }
};

std::any run(const Call& call, const Splitter& splitter, const DataParallelOptions& options);

}  // namespace detail
}  // namespace torchqrnn::parallel
