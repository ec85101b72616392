#pragma once

#include <torchqrnn/nn/checkpoint.h>

#include <map>
#include <string_view>

namespace torchqrnn::detail {

struct StoredStateDict {
  StateDict tensors;
  /// The version that torch's metadata has for each module, by the prefix of its tensors' names.
  /// A plain dict has none.
  std::map<std::string, std::int64_t> versions{};
};

/// Parses what `torch.save` wrote, and returns the entries that `key` and `prefix` choose. One that
/// is no tensor is an error if `strict`, and otherwise undefined.
///
/// `torch::pickle_load` cannot: it returns None for an OrderedDict, which every `state_dict()` is.
StoredStateDict read_state_dict(std::string_view file, const LoadOptions& options);

/// The name of the storage class under which `torch.save` writes this dtype, or nothing.
std::string_view storage_name(at::ScalarType dtype);

}  // namespace torchqrnn::detail
