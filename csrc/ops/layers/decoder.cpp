#include "ops/layers/decoder.h"

#include <ATen/ops/cat.h>

#include "ops/common/dispatch.h"
#include "ops/sequence/layout.h"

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
  const SequenceLayout layout{.batch_first = batch_first};
  const c10::SymInt batch = layout.rows(input);
  TORCH_CHECK(layout.rows(memory) == batch, "memory must have a batch of ", batch,
              " like the input, got shape ", memory.sym_sizes());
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

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_decoder_summaries", TORCH_FN(decoder_summaries));
}

}  // namespace torchqrnn::ops
