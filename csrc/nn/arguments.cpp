#include "nn/arguments.h"

#include <torch/csrc/autograd/function.h>

namespace torchqrnn::detail {
namespace {

/// LibTorch's own `data_parallel` marks a replica only by the node that it gives each parameter.
bool is_in_a_replica(const QRNNLayerImpl& layer) {
  const auto& node = layer.linear->weight.grad_fn();
  return thread_runs_a_replica || (node != nullptr && node->name().ends_with("ReduceAdd"));
}

void check_saved_history(const QRNNLayerImpl& layer, const ops::Batch& batch) {
  if (layer.saves_history()) {
    TORCH_CHECK(!is_in_a_replica(layer),
                "A data_parallel replica cannot keep prev_x for save_prev_x. Pass a QRNNState, as "
                "stream() does, or use DistributedDataParallel.");
    ops::check_can_keep_history(batch.data);
  }
  if (layer.options.window() == 1 || !layer.prev_x.defined()) {
    return;
  }
  if (!batch.packing) {
    ops::check_sequence("input", batch.data);
  }
  const std::int64_t sequences = batch.packing ? batch.packing->batch_sizes[0].item<std::int64_t>()
                                               : batch.data.size(batch.batch_first ? 0 : 1);
  const std::array<std::int64_t, 3> expected{layer.options.window() - 1, sequences,
                                             layer.options.input_size()};
  TORCH_CHECK(layer.prev_x.sizes() == expected, "The saved history prev_x must have shape ",
              at::IntArrayRef(expected), " for this input, got ", layer.prev_x.sizes(),
              ". Call reset_state() before changing the batch size.");
}

}  // namespace

ops::Batch as_batch(const at::Tensor& input, const at::Tensor& lengths, const at::Tensor& resets,
                    bool batch_first) {
  return {.data = input,
          .lengths = ops::if_defined(lengths),
          .resets = ops::if_defined(resets),
          .batch_first = batch_first};
}

ops::Batch as_batch(const torch::nn::utils::rnn::PackedSequence& input) {
  return {.data = input.data(),
          .packing = ops::Packing{input.batch_sizes(), ops::if_defined(input.sorted_indices()),
                                  ops::if_defined(input.unsorted_indices())}};
}

ops::Layer describe(const QRNNLayerImpl& layer) {
  const QRNNLayerOptions& options = layer.options;
  return ops::Layer{&kind_of(options), options.window(),    options.reverse(),
                    options.zoneout(), layer.is_training(), {layer.linear->weight}}
      .with("bias_ih", layer.linear->bias);
}

std::vector<ops::Layer> describe(c10::ArrayRef<QRNNLayerImpl*> layers) {
  return c10::fmap(layers, [](const QRNNLayerImpl* layer) { return describe(*layer); });
}

std::tuple<at::Tensor, at::Tensor> run_with_cells(const ops::Batch& batch,
                                                  c10::ArrayRef<QRNNLayerImpl*> layers,
                                                  const at::Tensor& hidden, ops::StateForm form,
                                                  const ops::LoopOptions& options) {
  ops::StackState state{{ops::if_defined(hidden)}};
  const bool has_history = std::ranges::any_of(layers, [](const QRNNLayerImpl* layer) {
    return layer->saves_history() || layer->prev_x.defined();
  });
  for (const QRNNLayerImpl* layer : has_history ? layers : layers.slice(0, 0)) {
    check_saved_history(*layer, batch);
    state.histories.push_back(ops::if_defined(layer->prev_x));
  }
  const auto [output, last] = ops::stack(batch, describe(layers), state, form, options);
  for (std::size_t row = 0; row < layers.size(); ++row) {
    if (layers[row]->saves_history()) {
      layers[row]->prev_x = last.histories[row]->detach();
    }
  }
  return {output, *last.cell};
}

std::tuple<at::Tensor, QRNNState> run_with_state(const ops::Batch& batch, ops::Layers layers,
                                                 const QRNNState& state,
                                                 const ops::LoopOptions& options) {
  const auto [output, last] =
      ops::stack(batch, layers, {{ops::if_defined(state.cell)}, ops::if_defined(state.history)},
                 ops::StateForm::WithHistory, options);
  return {output, QRNNState{*last.cell, *last.history}};
}

}  // namespace torchqrnn::detail
