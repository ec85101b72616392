#pragma once

#include <torchqrnn/nn/checkpoint.h>

#include <string_view>

namespace torchqrnn::detail {

/// Parses what `torch.save` wrote for a flat dict of tensors. `torch::pickle_load` cannot: it
/// returns None for an OrderedDict, which every `state_dict()` is.
StateDict read_state_dict(std::string_view file);

}  // namespace torchqrnn::detail
