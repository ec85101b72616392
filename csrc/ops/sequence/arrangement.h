// Turns a batch as the caller has it into what the layers work on, and the results back.
#pragma once

#include "ops/sequence/packing.h"

namespace torchqrnn::ops {

struct Batch {
  at::Tensor data;  ///< (T, B, I), (B, T, I), or a PackedSequence's (tokens, I).
  OptionalTensor lengths{};
  OptionalTensor resets{};
  std::optional<Packing> packing{};
  bool batch_first = false;
  bool lengths_are_checked = false;  ///< By `checked_lengths`.

  /// Of a batched input.
  c10::SymInt sequences() const {
    return packing ? read_batch_sizes(packing->batch_sizes).front()
                   : data.sym_size(batch_first ? 0 : 1);
  }
};

/// A packed batch is worked on where it lies. A padded one is too, unless its lengths can be read
/// and show enough padding to repay gathering the real steps. Either may reorder the sequences, and
/// the second leaves out empty ones.
class Arrangement {
 public:
  /// Checks the batch. `gate_features` is how many gates the layers compute for a step.
  Arrangement(const Batch& batch, std::int64_t gate_features);

  const SequenceLayout& layout() const { return layout_; }

  /// The caller's batch size.
  const c10::SymInt& sequences() const { return sequences_; }

  /// Three dimensions, as `layout` describes them.
  at::Tensor input() const;
  at::Tensor restore_output(const at::Tensor& output) const;

  /// States have their batch in dimension 1. A sequence that was left out keeps what it was
  /// `given`, or zeros.
  at::Tensor arrange_state(const at::Tensor& state) const;
  at::Tensor restore_state(const at::Tensor& state, const OptionalTensor& given) const;

 private:
  void arrange_packed();
  void arrange_lengths(std::int64_t gate_features);
  void gather_real_steps(at::IntArrayRef lengths, std::int64_t total);

  const Batch& batch_;
  SequenceLayout layout_;
  c10::SymInt sequences_;
  at::Tensor rows_;           ///< The padded batch's rows that were gathered, if any.
  at::Tensor order_;          ///< The caller's number of each sequence, if they differ.
  at::Tensor inverse_order_;  ///< Only if no sequence was left out.
};

}  // namespace torchqrnn::ops
