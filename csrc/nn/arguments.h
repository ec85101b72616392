// What the modules share in handling states, layers and packed sequences.
#pragma once

#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/qrnn_layer.h>
#include <torchqrnn/parallel/nested.h>

#include <vector>

#include "ops/layers/stack.h"

namespace torchqrnn::detail {

/// Set in the threads of `data_parallel`, whose replicas are thrown away after the call.
inline thread_local bool thread_runs_a_replica = false;

ops::Batch as_batch(const at::Tensor& input, const at::Tensor& lengths, const at::Tensor& resets,
                    bool batch_first);
ops::Batch as_batch(const torch::nn::utils::rnn::PackedSequence& input);

/// Runs the layers with a state of cells, and uses and renews what they have saved.
std::tuple<at::Tensor, at::Tensor> run_with_cells(const ops::Batch& batch,
                                                  c10::ArrayRef<QRNNLayerImpl*> layers,
                                                  const at::Tensor& hidden, ops::StateForm form,
                                                  const ops::LoopOptions& options);

std::tuple<at::Tensor, QRNNState> run_with_state(const ops::Batch& batch, ops::Layers layers,
                                                 const QRNNState& state,
                                                 const ops::LoopOptions& options);

ops::Layer describe(const QRNNLayerImpl& layer);
std::vector<ops::Layer> describe(c10::ArrayRef<QRNNLayerImpl*> layers);

inline const ops::Kind& kind_of(const QRNNLayerOptions& options) {
  return ops::kind_named(options.input_gate() ? "ifo" : (options.output_gate() ? "fo" : "f"));
}

using parallel::detail::with_data;

}  // namespace torchqrnn::detail
