#include "parallel/pieces.h"

#include "ops/sequence/window.h"

namespace torchqrnn::parallel::detail {
namespace {

at::Tensor with_a_step(const at::Tensor& sequence, int time_dim) {
  if (sequence.size(time_dim) > 0) {
    return sequence;
  }
  at::DimVector step(sequence.sizes());
  step[time_dim] = 1;
  return at::cat({sequence, sequence.new_zeros(step)}, time_dim);
}

/// Returns the real steps of each rank's piece of each sequence, as (ranks, B) on the CPU.
at::Tensor lengths_of_pieces(const std::vector<std::int64_t>& steps, const ops::Batch& batch) {
  const at::Tensor sizes = at::tensor(steps).unsqueeze(1);
  const std::int64_t rows = batch.data.size(batch.batch_first ? 0 : 1);
  if (!ops::is_given(batch.lengths)) {
    return sizes.expand({-1, rows});
  }
  const std::int64_t total = std::reduce(steps.begin(), steps.end());
  const at::Tensor whole = batch.data.new_empty({}).expand({total, rows, 1});
  const at::Tensor lengths = ops::inspected_lengths(*batch.lengths, whole, false, "lengths");
  return (lengths - (sizes.cumsum(0) - sizes)).clamp_min(0).minimum(sizes);
}

}  // namespace

Pieces::Pieces(const ProcessGroup& group, const std::vector<std::int64_t>& steps,
               const ops::Batch& batch)
    : group_(group), layout_{.batch_first = batch.batch_first} {
  const int rank = group_.get()->getRank();
  const at::Device device = batch.data.device();
  const at::Tensor lengths = lengths_of_pieces(steps, batch);
  lengths_ = lengths.to(device);
  if (lengths[rank].lt(std::max<std::int64_t>(steps[rank], 1)).any().item<bool>()) {
    layout_.lengths = lengths_[rank].contiguous();
  }
  const at::Tensor has_steps = lengths > 0;
  for (const bool reverse : {false, true}) {
    // A sequence without any steps keeps the given state.
    const at::Tensor holds = is_first(reverse) ? at::ones_like(has_steps[rank]) : has_steps[rank];
    const at::Tensor goes_on = before(has_steps, !reverse).any(0);
    directions_[reverse ? 1 : 0].finishes = (holds & ~goes_on).view({1, -1, 1}).to(device);
  }
  if (ops::is_given(batch.resets)) {
    layout_.resets =
        with_a_step(ops::checked_resets(*batch.resets, batch.data), layout_.time_dim());
    find_cuts(std::reduce(steps.begin(), steps.begin() + rank) > 0);
  }
}

void Pieces::find_cuts(bool follows_steps) {
  const at::Tensor flags = layout_.swap(layout_.resets.value());
  const at::Tensor times = at::arange(flags.size(0), lengths_.options()).unsqueeze(1);
  const at::Tensor resets = flags & (times < lengths_[group_.get()->getRank()]);
  const at::Tensor starts_anew = follows_steps ? resets[0] : at::zeros_like(resets[0]);
  const at::Tensor local = at::stack({resets.any(0), resets.slice(0, 1).any(0) | starts_anew});
  const at::Tensor all = gather(group_.get(), local.to(at::kByte)).to(at::kBool);
  directions_[0].cuts = all.select(1, 0);
  directions_[1].cuts = all.select(1, 1);
  starts_anew_ = starts_anew.view({1, -1, 1});
}

ops::Batch Pieces::local_batch(const at::Tensor& data) const {
  return {.data = with_a_step(data, layout_.time_dim()),
          .lengths = layout_.lengths,
          .resets = layout_.resets,
          .batch_first = layout_.batch_first,
          .lengths_are_checked = true};
}

bool Pieces::is_first(bool reverse) const {
  return group_.get()->getRank() == (reverse ? group_.get()->getSize() - 1 : 0);
}

at::Tensor Pieces::before(const at::Tensor& by_rank, bool descending) const {
  const int rank = group_.get()->getRank();
  return descending ? by_rank.slice(0, rank + 1).flip(0) : by_rank.slice(0, 0, rank);
}

at::Tensor Pieces::history(const at::Tensor& input, const ops::OptionalTensor& given,
                           std::int64_t window, bool reverse) const {
  const std::int64_t kept = window - 1;
  const int rank = group_.get()->getRank();
  at::Tensor local = ops::latest_inputs(layout_.directed(reverse), input, {}, window);
  if (reverse && starts_anew_.defined()) {
    local = local.masked_fill(starts_anew_, 0);
  }
  const at::Tensor placed = at::constant_pad_nd(
      local.unsqueeze(0), {0, 0, 0, 0, 0, 0, rank, group_.get()->getSize() - 1 - rank});
  const at::Tensor tails = before(sum_over_ranks(group_.get(), {placed})[0], reverse);

  // A short piece fills only the end of its tail. After a cut, the zeros before that count too.
  const at::Tensor& cuts = direction(reverse).cuts;
  const at::Tensor counts =
      before(cuts.defined() ? lengths_.masked_fill(cuts, kept) : lengths_, reverse);
  const at::Tensor ages = at::arange(kept, 0, -1, counts.options()).unsqueeze(1);
  const at::Tensor counts_too = (ages <= counts.unsqueeze(1)).flatten(0, 1);

  const at::Tensor first =
      ops::is_given(given) ? given->to(local.options()) : at::zeros_like(local);
  const at::Tensor is_real = at::cat({counts_too.new_ones({kept, local.size(1)}), counts_too});
  const at::Tensor latest = is_real.to(at::kByte).argsort(/*stable=*/true, 0).slice(0, -kept);
  return at::cat({first, tails.flatten(0, 1)}).gather(0, latest.unsqueeze(2).expand_as(local));
}

at::Tensor Pieces::incoming(const at::Tensor& decay, const at::Tensor& leaving, bool reverse,
                            bool backward, bool turns) const {
  const auto across_start = [&](const at::Tensor& value, bool crosses) {
    return reverse && crosses && starts_anew_.defined() ? value.masked_fill(starts_anew_, 0)
                                                        : value;
  };
  const bool descending = reverse != backward;
  const std::int64_t units = leaving.size(2);
  at::Tensor local = at::cat({turns ? decay : 1 - decay, across_start(leaving, !backward)});
  if (turns && units % 2 != 0) {
    local = at::constant_pad_nd(local, {0, 1});
  }
  const at::Tensor maps = before(gather(group_.get(), local), descending);
  if (maps.size(0) == 0) {
    return at::zeros_like(leaving);
  }
  at::Tensor f = maps.select(1, 0);
  ops::OptionalTensor cuts;
  if (direction(reverse).cuts.defined()) {
    cuts = before(direction(reverse).cuts, descending);
    f = f.masked_fill(cuts->unsqueeze(2), turns ? 0 : 1);
  }
  const at::Tensor all = ops::recurrence(
      f, maps.select(1, 1), local.new_zeros({1, local.size(1), local.size(2)}), cuts, false, turns);
  return across_start(all.slice(0, -1).slice(2, 0, units), backward);
}

}  // namespace torchqrnn::parallel::detail
