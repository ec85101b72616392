// The ranks' pieces of one batch, and what passes from piece to piece.
#pragma once

#include "distributed/collectives.h"
#include "ops/levels/call.h"
#include "ops/sequence/batch.h"

namespace torchqrnn::parallel::detail {

class Pieces : public ops::levels::Relay {
 public:
  /// `steps` has the size of each rank's piece. `batch` is this rank's, with the whole lengths.
  Pieces(const ProcessGroup& group, const std::vector<std::int64_t>& steps,
         const ops::Batch& batch);

  /// This rank's piece, with lengths of its own. An empty one gets a step of padding, so that every
  /// rank makes the same calls.
  ops::Batch local_batch(const at::Tensor& data) const;

  /// Whether a scan in this direction starts on this rank, and so from the given state.
  bool is_first(bool reverse) const;

  /// (1, B, 1): the sequences whose last state in this direction is this rank's.
  const at::Tensor& finishes(bool reverse) const { return direction(reverse).finishes; }

  /// The (window − 1, B, I) inputs that a layer reads before this piece. `given` is optional, and
  /// stands before the whole sequence.
  at::Tensor history(const at::Tensor& input, const ops::OptionalTensor& given, std::int64_t window,
                     bool reverse) const;

  at::Tensor incoming(const at::Tensor& decay, const at::Tensor& leaving, bool reverse,
                      bool backward, bool turns) const override;

 private:
  struct Direction {
    at::Tensor finishes;
    at::Tensor cuts;  ///< (ranks, B): the pieces that keep nothing of the state that enters them.
  };

  const Direction& direction(bool reverse) const { return directions_[reverse ? 1 : 0]; }
  void find_cuts(bool follows_steps);

  /// The rows of the ranks that come before this one, in the order in which they come.
  at::Tensor before(const at::Tensor& by_rank, bool descending) const;

  WeakGroup group_;
  ops::SequenceLayout layout_;  ///< Of this rank's piece.
  at::Tensor lengths_;          ///< (ranks, B): the real steps of each piece.
  std::array<Direction, 2> directions_;
  /// (1, B, 1): where this piece starts with a reset, which a reversed scan meets as it leaves.
  at::Tensor starts_anew_;
};

}  // namespace torchqrnn::parallel::detail
