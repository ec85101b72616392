// What the decoder takes from the encoder.
#pragma once

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// Checks the encoder's results against the decoder's input and one of its weights, and returns
/// `encoder_final` as (L, B, memory_size), with a bidirectional encoder's rows joined.
at::Tensor decoder_summaries(const at::Tensor& input, const at::Tensor& memory,
                             const at::Tensor& encoder_final, const OptionalTensor& weight,
                             std::int64_t layers, std::int64_t memory_size, bool batch_first);

/// Σ_s softmax_s(query_t · memory_s) memory_s, which is zero where the memory is empty.
at::Tensor attend(const at::Tensor& query, const at::Tensor& memory, const OptionalTensor& lengths,
                  bool batch_first);

}  // namespace torchqrnn::ops
