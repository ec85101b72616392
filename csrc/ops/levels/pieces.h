// Inference on the CPU takes a large batch in pieces. Their gates stay in the cache and in the
// allocator, where those of the whole batch would be mapped afresh for every call.
#pragma once

#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {

bool suits_pieces(const Level& level);

at::Tensor forward_in_pieces(const Level& level, const StageStates& states);

}  // namespace torchqrnn::ops::levels
