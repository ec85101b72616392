#include "ops/layers/pipeline.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>

#include "ops/layers/parts.h"
#include "ops/layers/stack_checks.h"
#include "ops/sequence/bounds.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {
namespace {

/// The steps or the rows [begin, end) of a padded batch.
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

class PipelineRun {
 public:
  PipelineRun(Layers layers, const StackState& state, const StackOptions& options)
      : options_(options) {
    for (std::size_t first = 0; first < layers.size(); first += stages_.back().size()) {
      std::size_t end = first + options.directions();
      while (end < layers.size() && layers[end].weight.device() == layers[first].weight.device()) {
        end += options.directions();
      }
      stages_.push_back(layers.slice(first, end - first));
      states.push_back(map_state(
          state_of_rows(state, layers, first, end - first),
          [&](const at::Tensor& part) { return part.to(layers[first].weight.device()); }));
    }
  }

  at::Tensor cut_time(const Batch& batch, std::int64_t chunks) {
    const int dim = batch.batch_first ? 1 : 0;
    const std::vector<std::int64_t> bounds =
        even_bounds(batch.data.sym_size(dim).guard_int(__FILE__, __LINE__), chunks);
    std::vector<at::Tensor> outputs;
    for (std::size_t end = 1; end < bounds.size(); ++end) {
      outputs.push_back(through(sliced(batch, true, bounds[end - 1], bounds[end]), states));
    }
    return at::cat(outputs, dim);
  }

  at::Tensor cut_batch(const Batch& batch, std::int64_t sequences, std::int64_t chunks) {
    const std::vector<std::int64_t> bounds = even_bounds(sequences, chunks);
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> packed_rows;
    std::vector<std::vector<StackState>> last(stages_.size());
    for (std::size_t chunk = 1; chunk < bounds.size(); ++chunk) {
      const std::int64_t begin = bounds[chunk - 1];
      const std::int64_t end = bounds[chunk];
      std::vector<StackState> own = c10::fmap(states, [&](const StackState& state) {
        return map_state(state, [&](const at::Tensor& part) { return part.slice(1, begin, end); });
      });
      outputs.push_back(through(batch.packing ? packed_piece(batch, begin, end, packed_rows)
                                              : sliced(batch, false, begin, end),
                                own));
      for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
        last[stage].push_back(std::move(own[stage]));
      }
    }
    states = c10::fmap(last, join_sequences);
    return batch.packing ? join_packed(outputs, packed_rows)
                         : at::cat(outputs, batch.batch_first ? 0 : 1);
  }

  std::vector<StackState> states;  ///< Of each stage.

 private:
  static Batch packed_piece(const Batch& batch, std::int64_t begin, std::int64_t end,
                            std::vector<at::Tensor>& packed_rows) {
    const auto [rows, sizes, order] =
        packed_range(batch.packing->batch_sizes, batch.packing->sorted_indices, begin, end);
    packed_rows.push_back(rows);
    return {.data = batch.data.index_select(0, rows.to(batch.data.device())),
            .packing = Packing{sizes, order, order.argsort()}};
  }

  at::Tensor through(Batch piece, std::vector<StackState>& own) const {
    for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
      StackOptions options = options_;
      options.feeds_more = options.feeds_more || stage + 1 < stages_.size();
      piece.data = piece.data.to(stages_[stage][0].weight.device());
      Part part = run_part(piece, stages_[stage], own[stage], options);
      piece.data = std::move(part.output);
      own[stage] = std::move(part.state);
    }
    return piece.data;
  }

  const StackOptions& options_;
  std::vector<Layers> stages_;  ///< Consecutive layers on one device.
};

}  // namespace

std::vector<at::Tensor> Pipelining::run(const Batch& given, Layers layers, const StackState& state,
                                        const StackOptions& options) {
  if (std::ranges::any_of(layers, is_given, &Layer::condition)) {
    return run_stack(given, layers, state, options);
  }
  Batch batch = given;
  if (!batch.packing && is_given(batch.lengths)) {
    // Waits for a GPU that holds them once, rather than in each piece.
    batch.lengths = inspected_lengths(*batch.lengths, batch.data, batch.batch_first, "lengths");
  }
  const c10::SymInt sequences = Arrangement(batch, 0).sequences();
  check_stack_state(batch.data, sequences, layers, state, options);

  PipelineRun run(layers, state, options);
  const at::Tensor output =
      batch.packing || std::ranges::any_of(layers, &Layer::reverse)
          ? run.cut_batch(batch, sequences.guard_int(__FILE__, __LINE__), chunks_)
          : run.cut_time(batch, chunks_);
  return as_results(batch.data, output, run.states, state, options);
}

}  // namespace torchqrnn::ops
