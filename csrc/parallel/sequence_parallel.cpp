#include <torchqrnn/parallel/sequence_parallel.h>

#include "parallel/time_split.h"

namespace torchqrnn::parallel::detail {

void share_parameters(const torch::nn::Module& module, const ProcessGroup& group) {
  TORCH_CHECK_VALUE(group, "SequenceParallel needs a process group");
  start_alike(group, module.named_parameters().pairs(), "SequenceParallel");
}

void run_on_piece(const torch::nn::Module& module, const ProcessGroup& group,
                  const std::function<void()>& call) {
  with_time_split(group, module.parameters().at(0).device(), Summing::Stack, call);
}

}  // namespace torchqrnn::parallel::detail
