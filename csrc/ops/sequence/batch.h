// A batch as the caller has it: padded, with lengths and resets, or packed. `Arrangement` turns it
// into what the layers work on, and their results back.
#pragma once

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// All of a PackedSequence but its data.
struct Packing {
  at::Tensor batch_sizes;
  OptionalTensor sorted_indices{};
  OptionalTensor unsorted_indices{};
};

struct Batch {
  at::Tensor data;  ///< (T, B, I), (B, T, I), or a PackedSequence's (tokens, I).
  OptionalTensor lengths{};
  OptionalTensor resets{};
  std::optional<Packing> packing{};
  bool batch_first = false;
  bool lengths_are_checked = false;  ///< True if they come from `checked_lengths`.

  /// Returns the batch size. The input must not be unbatched.
  c10::SymInt sequences() const;
};

/// A packed batch is worked on where it lies. A padded one is too, unless its lengths can be read
/// and show enough padding to repay gathering the real steps. Either may reorder the sequences, and
/// gathering leaves out the empty ones.
class Arrangement {
 public:
  /// Checks the batch. `gate_features` is how many gates all the layers compute for one step.
  Arrangement(const Batch& batch, std::int64_t gate_features);

  const SequenceLayout& layout() const { return layout_; }

  /// Returns the input with three dimensions, as `layout` describes them.
  at::Tensor input() const;
  at::Tensor restore_output(const at::Tensor& output) const;

  /// States have their batch in dimension 1. A sequence that was left out keeps the state that it
  /// was `given`, or gets zeros.
  at::Tensor arrange_state(const at::Tensor& state) const;
  at::Tensor restore_state(const at::Tensor& state, const OptionalTensor& given) const;

 private:
  void arrange_packed();
  void arrange_lengths(std::int64_t gate_features);
  void gather_real_steps(at::IntArrayRef lengths, std::int64_t total);

  const Batch& batch_;
  SequenceLayout layout_;
  c10::SymInt sequences_;     ///< The caller's batch size.
  at::Tensor rows_;           ///< The rows of the flattened batch that were gathered, if any.
  at::Tensor order_;          ///< The caller's number of each sequence, if ours differs.
  at::Tensor inverse_order_;  ///< It is undefined if a sequence was left out.
};

/// Copies a vector from the host to the device of `like`, without waiting for that device.
at::Tensor upload(const at::Tensor& vector, const at::Tensor& like);

/// Cuts [0, size) into at most `parts` even ranges, and returns where each begins and the last
/// ends. Only a size of 0 gives an empty range.
std::vector<std::int64_t> even_bounds(std::int64_t size, std::int64_t parts);

// lengths.cpp checks a caller's lengths and resets against a 3-dimensional input.

/// Returns the lengths as int64, which may be the argument itself. Where their values can be read,
/// they are checked now and come back on the CPU; that waits for a GPU that holds them. Otherwise
/// they are checked when the graph runs.
at::Tensor inspected_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                             std::string_view name);

/// True if `inspected_lengths` can read these values.
bool are_readable(const at::Tensor& lengths, const at::Tensor& input);

/// Returns inspected lengths as kernels take them: a copy on the input's device, clamped to [0, T].
at::Tensor kernel_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first);

/// Calls `inspected_lengths` and then `kernel_lengths`.
at::Tensor checked_lengths(const at::Tensor& lengths, const at::Tensor& input, bool batch_first,
                           std::string_view name);

/// Returns the resets on the input's device. The input may also be unbatched.
at::Tensor checked_resets(const at::Tensor& resets, const at::Tensor& input);

// packing.cpp checks a PackedSequence, pads it, and cuts it by sequence.

/// Takes a PackedSequence's batch_sizes, alone or followed by both of its orders.
std::optional<Packing> as_packing(OptionalTensors parts);

/// Checks the packing against the data, and returns its batch sizes. As nn.LSTM does, it trusts the
/// values of indices that are on a GPU, rather than wait for them.
std::vector<std::int64_t> checked_batch_sizes(const Packing& packing, const at::Tensor& data);

struct PackedRange {
  at::Tensor rows;  ///< The rows of the whole batch's data that belong to the range.
  Packing packing;
};

/// Describes the sequences [begin, end), by their original numbers. All results are on the CPU.
PackedRange packed_range(const Packing& whole, std::int64_t begin, std::int64_t end);

/// Puts the data of consecutive ranges back in the whole batch's order, given each range's `rows`.
at::Tensor join_packed(at::TensorList data, at::TensorList rows);

}  // namespace torchqrnn::ops
