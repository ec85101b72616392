// How `data_parallel` cuts arguments by batch and joins results.
#pragma once

#include <ATen/core/functional.h>
#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torchqrnn/parallel/nested.h>

#include <functional>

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
  /// Where the results have their batch. By default it is found.
  TORCH_ARG(OutputDims, output_dims);
};

namespace detail {

/// One call's division of the batch.
class Shards {
 public:
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const at::Tensor& input);
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const PackedSequence& input);

  /// `work` splits, runs and joins. It is called again if another division proves necessary.
  void settle(std::function<void()> work);

  std::size_t size() const { return attempt_.sizes.size(); }

  /// Calls `work(replica, shard)` on one thread per shard.
  void run(const std::function<void(torch::nn::Module&, std::size_t)>& work,
           bool has_explicit_state);

  /// `position` counts the arguments from 0.
  template <typename Value>
  std::decay_t<const Value> piece(const Value& value, std::size_t shard,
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
      if (is_per_sequence(std::ssize(value), tensors_in(value), position)) {
        return map_tensors(Value(value.begin() + begin(shard), value.begin() + begin(shard + 1)),
                           [&](const at::Tensor& tensor) { return tensor.to(devices_[shard]); });
      }
      return c10::fmap(value, [&](const auto& entry) { return piece(entry, shard, position); });
    } else {
      return value;
    }
  }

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
                  "A result that is no tensor, or a vector's size, differs between devices. Return "
                  "a tensor with a batch dimension, which output_dims can name.");
      return pieces[0];
    }
  }

 private:
  using Sizes = std::vector<std::int64_t>;

  enum class Phase : std::uint8_t { Splitting, Running, Checking, Joining };

  struct Attempt {
    Sizes sizes{};
    Sizes known_dims{};
    Sizes found_dims{};
    bool checks_time = true;
    bool has_scalars = false;
    Phase phase = Phase::Splitting;
  };

  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options);

  void choose_division();
  void divide(Sizes sizes, Sizes dims, bool checks_time);
  /// False after an error in the phase that may be `failing`.
  bool divide_unless(Phase failing, Sizes sizes, Sizes dims, bool checks_time);

  std::int64_t begin(std::size_t shard) const;
  std::optional<std::int64_t> known_dim(const at::Tensor& tensor, std::size_t position) const;
  bool is_per_sequence(std::int64_t entries, at::TensorList tensors, std::size_t position) const;
  at::Tensor tensor_piece(const at::Tensor& tensor, std::size_t shard, std::size_t position,
                          std::optional<std::int64_t> known) const;
  PackedSequence packed_piece(const PackedSequence& packed, std::size_t shard) const;
  at::Tensor join_leaves(const std::vector<at::Tensor>& pieces);
  PackedSequence join_leaves(const std::vector<PackedSequence>& pieces);

  std::shared_ptr<torch::nn::Module> module_;
  DataParallelOptions options_;
  std::vector<at::Device> devices_;
  at::Device output_device_;
  bool batch_first_;
  bool is_bare_;  ///< The module is one whose layouts are known.
  bool is_batched_ = true;
  std::int64_t batch_ = 1;
  std::optional<PackedSequence> packed_input_;
  std::function<void()> work_;
  Attempt attempt_;
};

}  // namespace detail
}  // namespace torchqrnn::parallel
