#include "ops/layers/decoder.h"

#include <ATen/ops/cat.h>

#include <limits>

#include "ops/common/dispatch.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {

at::Tensor decoder_summaries(const at::Tensor& input, const at::Tensor& memory,
                             const at::Tensor& encoder_final, const OptionalTensor& weight,
                             std::int64_t layers, std::int64_t memory_size, bool batch_first) {
  check_sequence("input", input);
  check_sequence("memory", memory, memory_size);
  check_floating("encoder_final", encoder_final);
  if (is_given(weight)) {
    check_matches_weight("input", input, *weight);
    check_matches_weight("memory", memory, *weight);
  }
  const c10::SymInt batch = input.sym_size(batch_dim(batch_first));
  TORCH_CHECK(memory.sym_size(batch_dim(batch_first)) == batch, "memory must have a batch of ",
              batch, " like the input, got shape ", memory.sym_sizes());
  if (encoder_final.dim() == 3 && memory_size % 2 == 0 && encoder_final.sym_size(0) / 2 == layers) {
    check_state("encoder_final", encoder_final, {c10::SymInt(layers) * 2, batch, memory_size / 2},
                input);
    return at::cat({encoder_final.slice(0, 0, std::nullopt, 2),
                    encoder_final.slice(0, 1, std::nullopt, 2)},
                   2)
        .to(input.scalar_type());
  }
  check_state("encoder_final", encoder_final, {layers, batch, memory_size}, input);
  return encoder_final.to(input.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& memory, const OptionalTensor& lengths,
                  bool batch_first) {
  check_sequence("query", query);
  check_sequence("memory", memory, query.sym_size(2));
  check_kernel_lengths(lengths, memory, batch_first);
  const at::Tensor steps = transpose_if(batch_first, memory);
  const at::Tensor values = zero_padding(steps, lengths).transpose(0, 1);
  at::Tensor scores = transpose_if(!batch_first, query).bmm(values.transpose(1, 2));
  if (is_given(lengths)) {
    // An empty memory stays unmasked: its softmax must not be NaN, and its values are zero.
    const at::Tensor visible = valid_steps(steps, lengths->clamp_min(1)).permute({1, 2, 0});
    scores = scores.where(visible, -std::numeric_limits<double>::infinity());
  }
  return transpose_if(!batch_first, scores.softmax(2).bmm(values));
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define_composite(library,
                   "_decoder_summaries(Tensor input, Tensor memory, Tensor encoder_final, "
                   "Tensor? weight, int layers, int memory_size, bool batch_first) -> Tensor",
                   TORCH_FN(decoder_summaries));
  define_composite(
      library, "_attend(Tensor query, Tensor memory, Tensor? lengths, bool batch_first) -> Tensor",
      TORCH_FN(attend));
}

}  // namespace torchqrnn::ops
