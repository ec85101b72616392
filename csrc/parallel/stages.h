// Which device of a Pipeline gets each layer, for both languages.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "ops/sequence/bounds.h"

namespace torchqrnn::parallel::detail {

/// The index of each layer's device, given each layer's tensors. The devices get even shares, but
/// layers that share a tensor stay with the first of them, and so do those between.
inline std::vector<std::int64_t> stages_of(const std::vector<std::vector<at::Tensor>>& layers,
                                           std::int64_t devices) {
  const std::vector<std::int64_t> bounds = ops::even_bounds(std::ssize(layers), devices);
  std::vector<std::int64_t> stages;
  std::unordered_map<const c10::TensorImpl*, std::int64_t> first_users;
  for (std::int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    stages.push_back(std::ranges::upper_bound(bounds, layer) - bounds.begin() - 1);
    for (const at::Tensor& tensor : layers[layer]) {
      if (tensor.defined()) {
        const auto first =
            stages.begin() + first_users.emplace(tensor.unsafeGetTensorImpl(), layer).first->second;
        std::fill(first + 1, stages.end(), *first);
      }
    }
  }
  return stages;
}

}  // namespace torchqrnn::parallel::detail
