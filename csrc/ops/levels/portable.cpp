// The portable path: for each stage, a library's GEMM and then a scan kernel. It runs everywhere.
#include <ATen/Parallel.h>

#include "ops/levels/paths.h"
#include "ops/sequence/batch.h"

namespace torchqrnn::ops::levels {
namespace {

/// The scan of one stage of one direction.
struct StageScan {
  const LevelPass& pass;
  const Activations& activations;
  int direction;
  int stage;

  /// Returns this stage's gates, or their gradients, out of its group's matrix.
  at::Tensor gates_in(const at::Tensor& matrix) const {
    const Level& level = pass.level;
    return as_steps(subview(matrix, 1, level.first_gate(direction, stage), level.rows_of(stage)),
                    pass.operands.input);
  }

  /// In backward, `output` is its gradient, and `args` describes the gates' gradients.
  /// `window_grad` is any gradient that the first cell gets from outside the scan, which a relay
  /// must pass on too.
  at::Tensor run(kernels::ScanArgs args, ScanPass scan_pass, const at::Tensor& gates,
                 const at::Tensor& output, const at::Tensor& window_grad = {}) const {
    const Level& level = pass.level;
    const States& states = pass.states[stage];
    const std::size_t layer = level.layer(direction);
    const at::Tensor& checkpoints = activations.checkpoints[stage];
    args.checkpoints = address(checkpoints, checkpoints.numel() / level.directions * direction);
    pass.describe_bias_terms(args.biases, direction);
    args.first_cells = states.address_in(states.first_cells, layer);
    args.carry_in = states.address_in(states.entering, layer);
    args.carry_out = states.address_in(states.leaving, layer);
    args.last_output = states.address_in(states.last_outputs, layer);
    const ScanInputs inputs{.x = gates_in(gates),
                            .mask = if_defined(pass.operands.zoneout_masks[stage][direction])};
    const auto launch = [&](bool summarizes) {
      return launch_scan(args, level.layout_of(direction), inputs, output,
                         level.scan_options(stage), scan_pass, summarizes);
    };
    if (states.relay != nullptr) {
      // A first pass over the gates finds this piece's affine map, and the ranks exchange those.
      const at::Tensor map = launch(/*summarizes=*/true).slice(3, 0, level.units[stage]);
      subview(states.entering, 0, layer, 1)
          .add_(states.relay->incoming(map[0],
                                       window_grad.defined() ? map[1] + window_grad : map[1],
                                       level.reverse[direction], scan_pass != ScanPass::Forward,
                                       level.kind->rules[stage].turns));
    }
    return launch(/*summarizes=*/false);
  }
};

/// Fills a stage's columns of `gate_grads`. Returns the gradient of its bias, if that is wanted.
at::Tensor scan_backward(const Backward& pass, int direction, int stage,
                         const at::Tensor& output_grad, const at::Tensor& gate_grads) {
  const Level& level = pass.level;
  const Rule& rule = level.kind->rules[stage];
  const StageScan scan{pass, pass.activations, direction, stage};
  const at::Tensor stage_grads = scan.gates_in(gate_grads);
  kernels::ScanArgs args;
  describe_gates(args.gate_grads, level.layout_of(direction), stage_grads, std::nullopt, rule);
  const at::Tensor partial_sums =
      scan.run(args, pass.wanted.biases ? ScanPass::BackwardWithBias : ScanPass::Backward,
               pass.activations.gates[level.group_of(direction)], output_grad,
               pass.grads.first_cells[direction]);
  if (!pass.wanted.biases) {
    return {};
  }
  if (partial_sums.defined()) {
    return backend_of(gate_grads).sum_rows(partial_sums);
  }
  const at::Tensor bias = backend_of(gate_grads).sum_rows(as_matrix(stage_grads));
  return rule.turns ? bias.mul_(level.kind->bias_factors({level.units[0]}, bias)) : bias;
}

// Inference on the CPU takes a large batch in pieces. A piece's gates stay in the cache and in the
// allocator, where those of the whole batch would be mapped afresh for every call.

std::int64_t tokens_per_piece(const Level& level) {
  constexpr std::int64_t kBytesForEachThread = 1 << 20;
  constexpr std::int64_t kRowsForAGoodGemm = 1024;
  const auto row_bytes =
      static_cast<std::int64_t>(level.gate_rows() * c10::elementSize(level.dtype));
  return std::max(kBytesForEachThread * at::get_num_threads() / row_bytes, kRowsForAGoodGemm);
}

bool suits_pieces(const Forward& pass) {
  const SequenceLayout& layout = pass.level.layout;
  return pass.operands.input.is_cpu() && !pass.level.training && pass.level.window == 1 &&
         pass.states[0].relay == nullptr && !pass.operands.zoneout_masks[0][0].defined() &&
         (layout.is_whole_and_time_first() || (layout.is_ragged() && !layout.has_resets())) &&
         pass.operands.tokens() >= 2 * tokens_per_piece(pass.level);
}

/// Runs the steps [first, first + count) of one direction, as a level of their own.
void run_piece(Level level, Operands operands, StageStates states, int direction,
               const at::Tensor& output, std::int64_t first, std::int64_t count) {
  at::Tensor places;
  if (level.layout.is_ragged()) {
    const TokenRange range = token_range(level.layout, first, count);
    level.layout = range.layout;
    places = range.places;
    states[0].first_sequence = states[1].first_sequence = range.first_sequence;
  }
  operands.input = places.defined() ? operands.input.index_select(0, places)
                                    : subview(operands.input, 0, first, count);
  Activations activations;
  if (level.has_two_stages()) {
    // This is a copy, since the first stage is about to overwrite the cells.
    activations.first_cells[direction] =
        subview(subview(states[0].entering, 0, level.layer(direction), 1), 1,
                states[0].first_sequence, level.layout.sequences(operands.input).expect_int())
            .to(level.dtype, /*non_blocking=*/false, /*copy=*/true);
  }
  const Forward piece{{level, operands, states}, activations};
  const at::Tensor target =
      places.defined() ? piece.allocate_output() : subview(output, 0, first, count);
  piece.scan_direction(direction, piece.input_gemm(direction).forward(), target);
  if (places.defined()) {
    const std::int64_t width = level.width();
    subview(output, 2, direction * width, width)
        .index_copy_(0, places, subview(target, 2, direction * width, width));
  }
}

at::Tensor forward_in_pieces(const Forward& whole) {
  const Level& level = whole.level;
  // Each piece reads its first cells where the piece before it left its last.
  StageStates carried;
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    const States& given = whole.states[stage];
    const at::Tensor cells = subview(given.leaving, 0, level.first_layer, level.directions);
    const at::Tensor first = subview(given.entering, 0, level.first_layer, level.directions);
    first.defined() ? cells.copy_(first) : cells.zero_();
    carried[stage] = {given.leaving, given.leaving, given.last_outputs};
  }
  at::Tensor output = whole.allocate_output();
  const std::int64_t steps = output.size(0);
  const std::int64_t piece_steps = kernels::ceil_div(tokens_per_piece(level), output.size(1));
  for (int direction = 0; direction < level.directions; ++direction) {
    for (std::int64_t done = 0; done < steps; done += piece_steps) {
      const std::int64_t count = std::min(piece_steps, steps - done);
      run_piece(level, whole.operands, carried, direction, output,
                level.reverse[direction] ? steps - done - count : done, count);
    }
  }
  return output;
}

}  // namespace

void Forward::scan_direction(int direction, const at::Tensor& gates,
                             const at::Tensor& output) const {
  const auto scan_into = [&](int stage, const at::Tensor& target) {
    StageScan{*this, activations, direction, stage}.run({}, ScanPass::Forward, gates, target);
  };
  if (level.has_two_stages()) {
    scan_into(0, allocate_cells(direction));
    if (states[0].relay != nullptr) {
      // The relay has changed the first cell, which the second stage's window reads too.
      const at::Tensor first = subview(states[0].entering, 0, level.layer(direction), 1);
      activations.first_cells[direction] = allocate({1, first.size(1), level.padded_cells}, gates);
      backend_of(first).copy(Copy{first, activations.first_cells[direction]});
    }
    add_cell_gemm(direction, gates);
    output_cells(direction, output);
  }
  scan_into(level.last_stage(), level.output_part(output, direction, level.last_stage()));
}

at::Tensor Forward::portable() const {
  RECORD_FUNCTION("torchqrnn::portable_forward", c10::ArrayRef<const c10::IValue>());
  if (suits_pieces(*this)) {
    return forward_in_pieces(*this);
  }
  at::Tensor output;
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gates = input_gemm(group).forward();
    // The output is allocated after the im2col buffer is freed, to lower peak memory.
    output = output.defined() ? output : allocate_output();
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      scan_direction(direction, gates, output);
      if (!level.training) {
        activations.cells[direction].reset();
      }
    }
    activations.gates[group] = level.training ? gates : at::Tensor();
  }
  return output;
}

void Backward::portable(at::Tensor output_grad) const {
  RECORD_FUNCTION("torchqrnn::portable_backward", c10::ArrayRef<const c10::IValue>());
  const int last = level.last_stage();
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gate_grads = allocate_gate_grads(group);
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      at::Tensor& bias = grads.biases[direction];
      bias = scan_backward(*this, direction, last, level.output_part(output_grad, direction, last),
                           gate_grads);
      if (level.has_two_stages()) {
        const at::Tensor of_first_stage = scan_backward(
            *this, direction, 0, through_cell_gemm(direction, gate_grads, output_grad), gate_grads);
        bias = wanted.biases ? at::cat({of_first_stage, bias}) : bias;
      }
    }
    if (group + 1 == level.groups()) {
      output_grad.reset();
    }
    through_input_gemm(group, gate_grads);
  }
}

}  // namespace torchqrnn::ops::levels
