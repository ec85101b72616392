// The plain route: a layer as three separate steps, which are a window, a linear map and a pooling.
// It serves whatever the engine does not: a hooked or replaced `linear`, and the decoder.
#pragma once

#include "ops/stack/stack.h"

namespace torchqrnn::ops {

/// Returns a mask with the first two sizes of `steps`, in which each entry is true with this
/// chance. Under vmap, it is batched if `like` is.
at::Tensor draw_mask(const at::Tensor& like, const at::Tensor& steps, const c10::SymInt& units,
                     double chance, const std::optional<at::Generator>& generator = {});

/// Applies dropout to a layer's output, with the mask that the engine would draw.
at::Tensor dropout(const at::Tensor& output, const LoopOptions& options);

/// Returns the output, and the last cell in float32 at least. `pooling` is "f", "fo" or "ifo".
std::tuple<at::Tensor, at::Tensor> pool(const SequenceLayout& layout, const at::Tensor& gates,
                                        const OptionalTensor& cell, std::string_view pooling,
                                        double zoneout, bool training);

struct DecoderResult : StackResult {
  at::Tensor last_gates;
};

/// Runs a decoder's layers one by one. Each `condition` is (B, gate rows), and is added to its
/// layer's gates at every step. Each layer has three gates, but an f-pooling leaves the third
/// alone.
DecoderResult run_decoder_layers(const at::Tensor& input, Layers layers, at::TensorList conditions,
                                 const StackState& state, bool batch_first,
                                 const LoopOptions& options);

/// Checks the encoder's results against the decoder's input and one of its weights, and returns
/// `encoder_final` as (L, B, memory_size), with a bidirectional encoder's rows joined.
at::Tensor decoder_summaries(const at::Tensor& input, const at::Tensor& memory,
                             const at::Tensor& encoder_final, const OptionalTensor& weight,
                             std::int64_t layers, std::int64_t memory_size, bool batch_first);

/// Returns Σ_s softmax_s(query_t · memory_s) memory_s, which is zero where the memory is empty.
at::Tensor attend(const at::Tensor& query, const at::Tensor& memory, const OptionalTensor& lengths,
                  bool batch_first);

}  // namespace torchqrnn::ops
