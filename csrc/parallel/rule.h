// How DataParallel splits a batch and joins the results, for both languages.
//
// Sizes can coincide, so none is taken for the batch just because it equals a shard's. A probe
// settles that: it runs the model on a few copied sequences, apart from the caller's run.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/sequence/scan_log.h"

namespace torchqrnn::parallel::detail {

using Sizes = std::vector<std::int64_t>;

/// They differ by one at most, and none is empty unless the batch is.
Sizes shard_sizes(std::int64_t batch, std::int64_t devices);

/// The dimension in which to split an argument: the `known` one, or the one of its first two that
/// has the batch's size. If both have, there is none, and the call must run whole.
std::optional<std::int64_t> argument_dim(std::string_view name, const Sizes& shape,
                                         std::int64_t batch, std::optional<std::int64_t> known);

/// The dimension in which to join the shards' results: the `stated` one, the `probed` one, or the
/// only one that has each shard's size.
std::int64_t result_dim(std::string_view name, const std::vector<Sizes>& shapes,
                        const Sizes& shards, std::optional<std::int64_t> stated,
                        std::optional<std::int64_t> probed);

/// The sequences that a probe runs: four, the same four with the middle two swapped, and three.
/// All are the first or one other, so sizes that depend on the data are the same in each run.
/// `input` has the batch in dimension 0.
std::vector<Sizes> probe_rows(const at::Tensor& input);

/// Raises if one result of the probe shows that a row affects its neighbours. `again` repeats
/// `four` with other random numbers, and `swapped` has drawn those of `four`.
void check_rows_are_separate(std::string_view name, const at::Tensor& four, const at::Tensor& again,
                             const at::Tensor& swapped, const at::Tensor& three, bool batch_first);

/// Raises if the steps that a layer saw follow the shards, and its batch does not. This also sees
/// into a model that returns only a loss.
void check_time_is_whole(const std::vector<std::vector<ops::LoggedScan>>& logs, const Sizes& shards,
                         bool batch_first);

}  // namespace torchqrnn::parallel::detail
