// SequenceParallel, for both languages: a stack's call on this rank's piece of time.
#pragma once

#include <functional>

#include "distributed/collectives.h"

namespace torchqrnn::parallel::detail {

/// Who sums the parameters' gradients over the ranks.
enum class Summing : std::uint8_t {
  Stack,
  Caller,  ///< It must, if ranks derive different weights from them, as weight drop does.
};

/// Runs `call`, in which every stack works on this rank's piece. If it fails before the ranks have
/// compared their arguments, the others get an error too. `device` is the parameters'.
void with_time_split(const ProcessGroup& group, at::Device device, Summing summing,
                     const std::function<void()>& call);

}  // namespace torchqrnn::parallel::detail
