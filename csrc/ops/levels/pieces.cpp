#include "ops/levels/pieces.h"

#include <ATen/Parallel.h>

#include "ops/levels/operands.h"
#include "ops/levels/portable.h"
#include "ops/levels/products.h"
#include "ops/levels/scans.h"
#include "ops/sequence/tokens.h"

namespace torchqrnn::ops::levels {
namespace {

std::int64_t rows_per_piece(const Level& level) {
  constexpr std::int64_t kBytesForEachThread = 1 << 20;
  constexpr std::int64_t kRowsForAGoodProduct = 1024;
  return std::max(
      kBytesForEachThread * at::get_num_threads() / (level.gate_rows * level.input.element_size()),
      kRowsForAGoodProduct);
}

/// Runs steps [first, first + count) of one direction.
void run_piece(Level piece, int direction, StageStates states, const at::Tensor& output,
               std::int64_t first, std::int64_t count) {
  const auto pool_into = [&](const at::Tensor& target) {
    if (piece.has_two_stages()) {
      // A copy, since the first stage is about to overwrite them.
      const States& carried = states[0];
      piece.cells[direction].first =
          part(part(carried.entering, 0, carried.row + direction, 1), 1, carried.first_sequence,
               piece.layout.sequences(target).expect_int())
              .to(piece.dtype, /*non_blocking=*/false, /*copy=*/true);
    }
    pool_direction(piece, direction, states, group_gates(piece, direction), target);
  };
  if (!piece.layout.is_ragged()) {
    piece.input = part(piece.input, 0, first, count);
    return pool_into(part(output, 0, first, count));
  }
  const TokenRange range = token_range(piece.layout, first, count);
  piece.layout = range.layout;
  piece.input = piece.input.index_select(0, range.places);
  states[0].first_sequence = states[1].first_sequence = range.first_sequence;
  const at::Tensor own = allocate({count, 1, piece.width()}, output);
  pool_into(own);
  output.index_copy_(0, range.places, own);
}

/// Each piece takes its first cells from where the one before left its last.
States carried_on(const States& states, int directions) {
  const at::Tensor cells = part(states.leaving, 0, states.row, directions);
  if (states.entering.defined()) {
    cells.copy_(part(states.entering, 0, states.row, directions));
  } else {
    cells.zero_();
  }
  return {.entering = states.leaving,
          .leaving = states.leaving,
          .last_outputs = states.last_outputs,
          .row = states.row};
}

}  // namespace

bool suits_pieces(const Level& level) {
  const SequenceLayout& layout = level.layout;
  return level.input.is_cpu() && level.window == 1 && !level.stages[0].masks[0].defined() &&
         (layout.is_whole_and_time_first() || (layout.is_ragged() && !layout.has_resets())) &&
         level.rows() >= 2 * rows_per_piece(level);
}

at::Tensor forward_in_pieces(const Level& level, const StageStates& states) {
  StageStates carried;
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    carried[stage] = carried_on(states[stage], level.directions);
  }
  at::Tensor output = allocate_output(level);
  const std::int64_t steps = output.size(0);
  const std::int64_t piece_steps = kernels::ceil_div(rows_per_piece(level), output.size(1));
  for (int direction = 0; direction < level.directions; ++direction) {
    for (std::int64_t done = 0; done < steps; done += piece_steps) {
      const std::int64_t count = std::min(piece_steps, steps - done);
      run_piece(level, direction, carried, side_of(level, direction, output),
                level.reverse[direction] ? steps - done - count : done, count);
    }
  }
  return output;
}

}  // namespace torchqrnn::ops::levels
