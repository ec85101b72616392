// The parts of the parallel wrappers that Python and C++ share.
#pragma once

#include "distributed/collectives.h"

namespace torchqrnn::parallel::detail {

/// For Pipeline. Given each layer's tensors, returns the index of each layer's device. The devices
/// get even shares, but layers that share a tensor stay with the first of them, as do those
/// between.
std::vector<std::int64_t> assign_layers(const std::vector<std::vector<at::Tensor>>& layers,
                                        std::int64_t devices);

/// For SequenceParallel. Runs `call`, in which every stack works on this rank's piece of time. If
/// it fails before the ranks have compared their arguments, the others get an error too.
///
/// `device` is the parameters'. With `sums_grads`, the stack sums its weights' gradients over the
/// ranks. Python sums those of the parameters instead, since weight drop makes the weights differ.
void with_time_split(const ProcessGroup& group, at::Device device, bool sums_grads,
                     const std::function<void()>& call);

}  // namespace torchqrnn::parallel::detail
