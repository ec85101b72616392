// What the library's own files add to the public header of this name.
#pragma once

#include <torchqrnn/parallel/shards.h>

#include <numeric>

namespace torchqrnn::parallel::detail {

/// An argument could be split in two ways.
struct Ambiguous : std::runtime_error {
  explicit Ambiguous(std::size_t position) : runtime_error(c10::str("argument ", position)) {}
};

inline Sizes consecutive_rows(std::int64_t first, std::int64_t count) {
  Sizes rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

struct Layout {
  Dims dims{};
  std::string failure{};  ///< What the model threw, if the probe failed.
  bool needs_whole_batch = false;
  std::vector<std::string> settings{};  ///< Those of the calls for which `dims` was confirmed.
};

/// Learns from clones and a few copied sequences where the results have their batch. Throws if
/// splitting the batch would cut time, or if a result has no batch.
Layout probe(const Call& call, const Splitter& splitter, const Sizes& stated,
             std::int64_t smallest_shard);

}  // namespace torchqrnn::parallel::detail
