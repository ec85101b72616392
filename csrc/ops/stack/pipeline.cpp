// Pipeline's stand-in for the loop, in both languages.
#include "ops/stack/stack.h"

namespace torchqrnn::ops {
namespace {

/// Returns the steps or the rows [begin, end) of a padded batch.
Batch sliced(const Batch& batch, bool by_time, std::int64_t begin, std::int64_t end) {
  const int dim = by_time == batch.batch_first ? 1 : 0;
  Batch piece{.data = batch.data.slice(dim, begin, end), .batch_first = batch.batch_first};
  if (is_given(batch.lengths)) {
    piece.lengths = by_time ? batch.lengths->sub(begin).clamp(0, end - begin)
                            : batch.lengths->slice(0, begin, end);
  }
  if (is_given(batch.resets)) {
    piece.resets = batch.resets->slice(dim, begin, end);
  }
  return piece;
}

Batch packed_piece(const Batch& batch, std::int64_t begin, std::int64_t end,
                   std::vector<at::Tensor>& packed_rows) {
  const auto [rows, packing] = packed_range(*batch.packing, begin, end);
  packed_rows.push_back(rows);
  return {.data = batch.data.index_select(0, rows.to(batch.data.device())), .packing = packing};
}

/// Consecutive layers on one device.
struct Block {
  Layers layers;
  State state;                ///< The one with which the next piece of time starts.
  std::vector<State> last{};  ///< The last state of each piece of the batch.

  at::Device device() const { return layers[0].weights[0].device(); }
};

std::vector<Block> blocks_of(Layers layers, State state, std::size_t directions) {
  // A later piece of time needs the histories, whether or not the caller does.
  state.histories.resize(layers.size());
  std::vector<Block> blocks;
  for (std::size_t first = 0, end = 0; first < layers.size(); first = end) {
    const at::Device device = layers[first].weights[0].device();
    while (end < layers.size() && layers[end].weights[0].device() == device) {
      end += directions;
    }
    blocks.push_back({layers.slice(first, end - first),
                      state.of_layers(first, end - first).map([&](const at::Tensor& part) {
                        return part.to(device);
                      })});
  }
  return blocks;
}

}  // namespace

Result Pipelining::run(const Batch& given, Layers layers, const State& state,
                       const LoopOptions& options) {
  Batch batch = given;
  if (!batch.packing && is_given(batch.lengths)) {
    // This waits once for a GPU that holds the lengths, rather than in each piece.
    batch.lengths = inspected_lengths(*batch.lengths, batch.data, batch.batch_first, "lengths");
  }
  // This checks the whole batch, of which each piece shows only a part.
  const Arrangement checked(batch, 0);
  const bool by_time = !batch.packing && std::ranges::none_of(layers, &Layer::reverse);
  const int dim = by_time == batch.batch_first ? 1 : 0;
  const std::vector<std::int64_t> bounds = even_bounds(
      (by_time ? batch.data.sym_size(dim) : batch.sequences()).guard_int(__FILE__, __LINE__),
      chunks);
  std::vector<Block> blocks = blocks_of(layers, state, options.directions());
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> packed_rows;
  for (std::size_t chunk = 1; chunk < bounds.size(); ++chunk) {
    const std::int64_t begin = bounds[chunk - 1];
    const std::int64_t end = bounds[chunk];
    Batch piece = batch.packing ? packed_piece(batch, begin, end, packed_rows)
                                : sliced(batch, by_time, begin, end);
    const auto sequences_of_piece = [&](const at::Tensor& part) {
      return part.slice(1, begin, end);
    };
    for (Block& block : blocks) {
      LoopOptions of_block = options;
      of_block.feeds_more = options.feeds_more || &block != &blocks.back();
      piece.data = piece.data.to(block.device());
      Result result =
          run_layers(piece, block.layers,
                     by_time ? block.state : block.state.map(sequences_of_piece), of_block);
      piece.data = std::move(result.output);
      (by_time ? block.state : block.last.emplace_back()) = std::move(result.state);
    }
    outputs.push_back(piece.data);
  }
  const std::vector<State> states = c10::fmap(blocks, [&](const Block& block) {
    return by_time ? block.state : join_states(block.last, 1, block.device());
  });
  return {batch.packing ? join_packed(outputs, packed_rows) : at::cat(outputs, dim),
          join_states(states, 0, blocks.back().device())};
}

}  // namespace torchqrnn::ops
