#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace torchqrnn::ops {

/// Cuts [0, size) into at most `parts` even ranges, and returns where each begins and the last
/// ends. Only size 0 gives an empty one.
inline std::vector<std::int64_t> even_bounds(std::int64_t size, std::int64_t parts) {
  const std::int64_t count = std::clamp<std::int64_t>(size, 1, parts);
  std::vector<std::int64_t> bounds;
  for (std::int64_t part = 0; part <= count; ++part) {
    bounds.push_back((size * part + count - 1) / count);
  }
  return bounds;
}

}  // namespace torchqrnn::ops
