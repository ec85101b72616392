// How DataParallel splits a batch and joins the results, for both languages. It sees only sizes.
//
// Sizes can coincide, so none is taken for the batch just because it equals a shard's. Shards of
// unequal size settle it: only the batch follows them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/sequence/scan_log.h"

namespace torchqrnn::parallel::detail {

using Sizes = std::vector<std::int64_t>;

/// The size of each shard. To be `unequal`, they differ by two sequences, or leave a device idle.
Sizes shard_sizes(std::int64_t batch, std::int64_t devices, bool unequal);

/// The dimension in which to split an argument: the `known` one, or the one of its first two that
/// has the batch's size. If both have, there is none, and the call must run whole.
std::optional<std::int64_t> argument_dim(std::string_view name, const Sizes& shape,
                                         std::int64_t batch, std::optional<std::int64_t> known);

/// The dimension in which to join the shards' results: the `known` one, or the only one that
/// has each shard's size.
std::int64_t result_dim(std::string_view name, const std::vector<Sizes>& shapes,
                        const Sizes& shards, std::optional<std::int64_t> known);

/// Raises if the steps that a layer saw follow the shards, and its batch does not.
void check_time_is_whole(const std::vector<std::vector<ops::LoggedScan>>& logs, const Sizes& shards,
                         bool batch_first);

}  // namespace torchqrnn::parallel::detail
