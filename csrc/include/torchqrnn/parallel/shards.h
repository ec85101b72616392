// How `data_parallel` cuts arguments by batch and joins results.
#pragma once

#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/state.h>

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

namespace torchqrnn::parallel {

struct DataParallelOptions {
  /// By default every GPU if the module is on one, else its own device.
  TORCH_ARG(std::vector<at::Device>, devices);
  /// By default the first of `devices`.
  TORCH_ARG(std::optional<at::Device>, output_device);
  /// By default that of the first recurrent module inside.
  TORCH_ARG(std::optional<bool>, batch_first);
};

namespace detail {

using torch::nn::utils::rnn::PackedSequence;

/// One call's division of the batch. A tensor's batch is in the dimension where its role puts it
/// (the batch dimension for a sequence, 1 for a state, 0 for lengths), or else in the other of its
/// first two dimensions.
class Shards {
 public:
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const at::Tensor& input);
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options,
         const PackedSequence& input);

  std::size_t size() const { return bounds_.size() - 1; }

  /// Calls `work(replica, shard)` on one thread per shard, in the caller's grad mode, autocast
  /// state and streams. Gradients flow from the replicas to the module.
  void run(const std::function<void(torch::nn::Module&, std::size_t)>& work,
           bool has_explicit_state) const;

  at::Tensor piece(const at::Tensor& tensor, std::size_t shard, bool is_sequence) const;
  PackedSequence piece(const PackedSequence& packed, std::size_t shard, bool is_sequence) const;
  QRNNState piece(const QRNNState& state, std::size_t shard, bool is_sequence) const;

  template <typename Value>
  Value piece(const Value& value, std::size_t /*shard*/, bool /*is_sequence*/) const {
    return value;
  }

  template <typename Value>
  std::optional<Value> piece(const std::optional<Value>& value, std::size_t shard,
                             bool is_sequence) const {
    return value ? std::optional(piece(*value, shard, is_sequence)) : std::nullopt;
  }

  template <typename... Values>
  std::tuple<Values...> piece(const std::tuple<Values...>& values, std::size_t shard,
                              bool is_sequence) const {
    return std::apply(
        [&](const auto&... value) { return std::tuple(piece(value, shard, is_sequence)...); },
        values);
  }

  at::Tensor join(const std::vector<at::Tensor>& pieces, bool is_sequence) const;
  PackedSequence join(const std::vector<PackedSequence>& pieces, bool is_sequence) const;
  QRNNState join(const std::vector<QRNNState>& pieces, bool is_sequence) const;

  /// The first tensor of a result is its sequence; the others are states.
  template <typename... Values>
  std::tuple<Values...> join(const std::vector<std::tuple<Values...>>& pieces,
                             bool is_sequence) const {
    const auto join_part = [&]<std::size_t Part>() {
      std::vector<std::tuple_element_t<Part, std::tuple<Values...>>> parts;
      parts.reserve(pieces.size());
      for (const auto& piece : pieces) {
        parts.push_back(std::get<Part>(piece));
      }
      return join(parts, is_sequence && Part == 0);
    };
    return [&]<std::size_t... Part>(std::index_sequence<Part...>) {
      return std::tuple<Values...>(join_part.template operator()<Part>()...);
    }(std::index_sequence_for<Values...>());
  }

 private:
  Shards(std::shared_ptr<torch::nn::Module> module, const DataParallelOptions& options);
  void divide(std::int64_t batch);
  std::vector<std::int64_t> candidate_dims(const at::Tensor& tensor, bool is_sequence) const;

  std::shared_ptr<torch::nn::Module> module_;
  std::vector<at::Device> devices_;
  at::Device output_device_;
  std::int64_t sequence_dim_;
  std::vector<std::int64_t> bounds_;
  std::optional<PackedSequence> packed_input_;
};

}  // namespace detail
}  // namespace torchqrnn::parallel
