#include "parallel/rule.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/functional.h>
#include <ATen/ops/promote_types.h>

#include <numeric>

#include "ops/sequence/bounds.h"

namespace torchqrnn::parallel::detail {
namespace {

/// The dimensions in which the shapes have the shards' sizes, while the others agree.
Sizes following_dims(const std::vector<Sizes>& shapes, const Sizes& shards) {
  Sizes dims;
  for (std::int64_t dim = 0; dim < std::ssize(shapes[0]); ++dim) {
    Sizes expected = shapes[0];
    bool follows = true;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      expected[dim] = shards[shard];
      follows = follows && shapes[shard] == expected;
    }
    if (follows) {
      dims.push_back(dim);
    }
  }
  return dims;
}

/// The mean relative difference, in which no huge or infinite entry hides the others.
double difference(const at::Tensor& first, const at::Tensor& second) {
  const at::ScalarType type = at::promote_types(first.scalar_type(), at::kFloat);
  const at::Tensor a = first.to(type);
  const at::Tensor b = second.to(type);
  constexpr double kNearZero = 1e-4;
  return ((a - b).abs() / (a.abs() + b.abs() + kNearZero)).nan_to_num(0).mean().item<double>();
}

std::string time_was_cut(bool batch_first, std::string_view evidence) {
  return c10::str("Splitting dimension ", batch_first ? 0 : 1,
                  " of the input would cut time and not the batch: ", evidence,
                  ". Give the wrapper batch_first=", batch_first ? "False" : "True",
                  ", which describes the model's input and not its layers'.");
}

}  // namespace

Sizes shard_sizes(std::int64_t batch, std::int64_t devices) {
  Sizes sizes = ops::even_bounds(batch, devices);
  std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  sizes.erase(sizes.begin());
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
                        const Sizes& shards, std::optional<std::int64_t> stated,
                        std::optional<std::int64_t> probed) {
  Sizes fitting = following_dims(shapes, shards);
  if (const std::optional<std::int64_t> known = stated ? stated : probed) {
    std::erase_if(fitting, [&](std::int64_t dim) {
      return dim != *known && dim != *known + std::ssize(shapes[0]);
    });
  }
  if (fitting.size() == 1) {
    return fitting[0];
  }
  const std::string got = c10::str(
      "got shapes ",
      c10::Join(", ", c10::fmap(shapes, [](const Sizes& shape) { return at::IntArrayRef(shape); })),
      " from batches of ", at::IntArrayRef(shards));
  TORCH_CHECK(!stated, "output_dims puts the batch of ", name, " in dimension ", *stated,
              ", and the other sizes must agree between devices, but ", got);
  TORCH_CHECK(false, name,
              " must have the batch as a dimension of its own, which output_dims can name, and "
              "other sizes that agree between devices, but ",
              got);
}

std::vector<Sizes> probe_rows(const at::Tensor& input) {
  std::int64_t other = input.size(0) - 1;
  while (other > 1 && input[other].equal(input[0])) {
    --other;
  }
  return {{0, 0, other, other}, {0, other, 0, other}, {0, 0, other}};
}

void check_rows_are_separate(std::string_view name, const at::Tensor& four, const at::Tensor& again,
                             const at::Tensor& swapped, const at::Tensor& three, bool batch_first) {
  if (four.dim() == 0 || four.sizes() != again.sizes() || four.sizes() != swapped.sizes()) {
    return;
  }
  // A row that keeps its place keeps its bits, unless the model sums with atomics. One that moves
  // may be rounded otherwise, in half precision too.
  const double in_place = four.scalar_type() == at::kDouble ? 1e-10 : 1e-5;
  constexpr double kUnrepeatable = 5e-3;
  constexpr double kMoved = 0.05;
  const bool repeats = difference(four, again) == 0;
  const Sizes dims = following_dims({four.sizes().vec(), three.sizes().vec()}, {4, 3});
  bool is_mixed = false;
  if (dims.size() == 1) {
    const std::vector<at::Tensor> rows = four.unbind(dims[0]);
    const std::vector<at::Tensor> others = swapped.unbind(dims[0]);
    const double ends = std::max(difference(rows[0], others[0]), difference(rows[3], others[3]));
    // The first two are the same sequence, which tells even if the whole input is constant.
    is_mixed =
        repeats ? ends > in_place || difference(rows[0], rows[1]) > kMoved : ends > kUnrepeatable;
  } else if (four.sizes() == three.sizes()) {
    // It cannot be joined anyway, but this is the better advice for a last state.
    is_mixed = repeats && difference(four, swapped) > in_place;
  }
  TORCH_CHECK_VALUE(
      !is_mixed, time_was_cut(batch_first, c10::str(name, " depends on its order")),
      " If the model mixes its sequences on purpose, give batch_first and output_dims.");
}

void check_time_is_whole(const std::vector<std::vector<ops::LoggedScan>>& logs, const Sizes& shards,
                         bool batch_first) {
  for (std::size_t call = 0; shards.size() > 1 && call < logs[0].size(); ++call) {
    const auto [steps, rows] = logs[0][call];
    // A layer's batch may be a multiple of the shard's.
    bool is_cut = shards.front() != shards.back() || rows % shards[0] != 0;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      is_cut = is_cut && logs[shard].size() == logs[0].size() &&
               logs[shard][call] == ops::LoggedScan(shards[shard], rows);
    }
    TORCH_CHECK_VALUE(
        !is_cut,
        time_was_cut(batch_first, c10::str("given ", steps, " of it, a recurrent layer saw ", steps,
                                           " steps of ", rows, " sequences")));
  }
}

}  // namespace torchqrnn::parallel::detail
