#include "parallel/rule.h"

#include <ATen/core/functional.h>

#include <numeric>

#include "ops/sequence/bounds.h"

namespace torchqrnn::parallel::detail {
namespace {

using ops::LoggedScan;

bool are_equal(const Sizes& sizes) {
  return std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end();
}

/// One layer's call, in each shard.
using Call = std::vector<LoggedScan>;

bool has_equal_rows(const std::vector<LoggedScan>& scans) {
  return are_equal(c10::fmap(scans, [](const LoggedScan& scan) { return scan.rows; }));
}

/// The calls that every shard made. If their numbers differ, a loop over steps counts as one call.
std::vector<Call> common_calls(const std::vector<std::vector<LoggedScan>>& logs) {
  if (are_equal(c10::fmap(logs, [](const auto& log) { return std::ssize(log); }))) {
    std::vector<Call> calls;
    calls.reserve(logs[0].size());
    for (std::size_t index = 0; index < logs[0].size(); ++index) {
      calls.push_back(c10::fmap(logs, [&](const auto& log) { return log[index]; }));
    }
    return calls;
  }
  Call loop;
  for (const std::vector<LoggedScan>& log : logs) {
    // A loop over the sequences of a shard is as it should be.
    if (log.empty() || !has_equal_rows(log) || (log[0].rows == 1 && log[0].steps > 1)) {
      return {};
    }
    loop.push_back({0, log[0].rows});
    for (const LoggedScan& scan : log) {
      loop.back().steps += scan.steps;
    }
  }
  return {loop};
}

bool is_cut_in_time(const Call& call, const Sizes& shards, bool any_batch_follows) {
  const LoggedScan& first = call[0];
  if (are_equal(shards)) {
    return first.steps == shards[0] && first.rows % shards[0] != 0;
  }
  // Its steps are its longest length, whatever was cut.
  if (first.is_packed) {
    return !any_batch_follows;
  }
  // A model may lay its sequences end to end.
  const bool is_one_row = first.has_resets && first.rows == 1 && first.steps != shards[0];
  const auto smallest = std::ranges::min_element(shards) - shards.begin();
  return !is_one_row && has_equal_rows(call) && first.steps > call[smallest].steps;
}

}  // namespace

Sizes shard_sizes(std::int64_t batch, std::int64_t devices, bool unequal) {
  Sizes sizes = ops::even_bounds(batch, devices);
  std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  sizes.erase(sizes.begin());
  if (unequal && sizes.size() > 1 && are_equal(sizes)) {
    ++sizes.front();
    if (--sizes.back() == 0) {
      sizes.pop_back();
    }
  }
  return sizes;
}

std::optional<std::int64_t> argument_dim(std::string_view name, const Sizes& shape,
                                         std::int64_t batch, std::optional<std::int64_t> known) {
  Sizes fitting;
  for (std::int64_t dim = 0; dim < std::min<std::int64_t>(std::ssize(shape), 2); ++dim) {
    if (shape[dim] == batch && known.value_or(dim) == dim) {
      fitting.push_back(dim);
    }
  }
  TORCH_CHECK(!fitting.empty(), name, " must have a batch of ", batch,
              " like the input, in dimension ", known ? std::to_string(*known) : "0 or 1",
              ", got shape ", at::IntArrayRef(shape));
  return fitting.size() == 1 ? std::optional(fitting[0]) : std::nullopt;
}

std::int64_t result_dim(std::string_view name, const std::vector<Sizes>& shapes,
                        const Sizes& shards, std::optional<std::int64_t> known) {
  const std::int64_t rank = std::ssize(shapes[0]);
  const auto joins_in = [&](std::int64_t dim) {
    Sizes expected = shapes[0];
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      expected[dim] = shards[shard];
      if (shapes[shard] != expected) {
        return false;
      }
    }
    return true;
  };
  Sizes fitting;
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    if ((!known || *known == dim || *known + rank == dim) && joins_in(dim)) {
      fitting.push_back(dim);
    }
  }
  if (fitting.size() == 1) {
    return fitting[0];
  }
  const std::string got = c10::str(
      "got shapes ",
      c10::Join(", ", c10::fmap(shapes, [](const Sizes& shape) { return at::IntArrayRef(shape); })),
      " from batches of ", at::IntArrayRef(shards));
  TORCH_CHECK(!known, "output_dims puts the batch of ", name, " in dimension ", *known,
              ", and the other sizes must agree between devices, but ", got);
  TORCH_CHECK(false, name,
              " must have the batch as a dimension of its own, which output_dims can name, and "
              "other sizes that agree between devices, but ",
              got);
}

void check_time_is_whole(const std::vector<std::vector<LoggedScan>>& logs, const Sizes& shards,
                         bool batch_first) {
  const std::vector<Call> calls = common_calls(logs);
  const bool any_batch_follows = !std::ranges::all_of(calls, has_equal_rows);
  for (const Call& call : calls) {
    TORCH_CHECK_VALUE(
        shards.size() == 1 || !is_cut_in_time(call, shards, any_batch_follows),
        "Splitting dimension ", batch_first ? 0 : 1, " of the input into ", at::IntArrayRef(shards),
        " cut time and not the batch: a recurrent layer saw ", call[0].steps, " steps of ",
        call[0].rows, " sequences on the first device. Give the wrapper batch_first=",
        batch_first ? "False" : "True", ", which describes the model's input and not its layers'.");
  }
}

}  // namespace torchqrnn::parallel::detail
