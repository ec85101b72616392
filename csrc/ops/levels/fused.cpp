// The fused path: it describes each stage of a level to the Hopper kernel in kernels/cuda/sm90.
#include "ops/levels/fused.h"

#include <ATen/cuda/CUDAContextLight.h>

namespace torchqrnn::ops::levels {
namespace {

/// Describes the last dimension of an array from `first` on, in runs of `units`.
sm90::Rows describe_rows(const at::Tensor& array, std::int64_t first, std::int64_t units) {
  void* data = address(array, first);
  const std::int64_t pitch = array.stride(-2);
  const bool is_aligned =
      kernels::cuda::is_aligned(data, 16) && (pitch | units) * array.element_size() % 16 == 0;
  return {data, static_cast<int>(pitch), is_aligned ? 1 : 0};
}

void set_windows(sm90::LayerArgs& args, const Level& level, sm90::Window first,
                 sm90::Window second = {}) {
  const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(level.dtype));
  args.windows[0] = first;
  args.windows[1] = second;
  args.lines = first.lines(element_bytes) + second.lines(element_bytes);
}

/// Describes one stage of all directions, with forward's GEMM and without its output.
sm90::LayerArgs describe_stage(const LevelPass& pass, const Activations& activations, int stage,
                               const kernels::Sequences& sequences, std::int64_t table_taps) {
  const auto& [level, operands, all_states] = pass;
  const States& states = all_states[stage];
  const ScanOptions options = level.scan_options(stage);
  const auto across = static_cast<int>(operands.input.size(1));
  sm90::LayerArgs args;
  args.sequences = sequences;
  args.step_rows = level.layout.batch_first ? 1 : across;
  args.batch_rows = level.layout.batch_first ? across : 1;
  set_windows(args, level,
              {static_cast<int>(level.padded_features), static_cast<int>(level.window)},
              {static_cast<int>(level.padded_cells), static_cast<int>(stage * kCellTaps)});
  args.units = static_cast<int>(level.units[stage]);
  args.gate_scale = static_cast<float>(options.gate_scale);
  args.inverse_gate_scale = static_cast<float>(options.inverse_gate_scale());
  args.forget_sign = static_cast<float>(options.forget_sign());
  args.multiprocessors = at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
  args.saved = static_cast<float*>(address(activations.checkpoints[stage]));
  args.tiling = sm90::tile_layer({sequences.steps, sequences.count(), sequences.is_ragged()},
                                 args.units, options.rule.gates, table_taps, level.directions);

  for (int direction = 0; direction < level.directions; ++direction) {
    const int group = level.group_of(direction);
    const std::size_t layer = level.layer(direction);
    const std::int64_t first_gate = level.first_gate(direction, stage);
    sm90::Direction& side = args.directions[direction];
    side.sources[0] =
        describe_source(as_matrix(operands.input), operands.histories[direction],
                        subview(operands.weights[group], 0, first_gate, level.rows_of(stage)));
    if (stage > 0) {
      side.sources[1] =
          describe_source(as_matrix(activations.cells[direction]),
                          activations.first_cells[direction], operands.cell_weights[direction]);
    }
    side.bias = address(operands.biases[group], first_gate);
    pass.describe_bias_terms(side.terms, direction);
    side.mask = static_cast<std::uint8_t*>(address(operands.zoneout_masks[stage][direction]));
    side.carry_in = static_cast<float*>(states.address_in(states.entering, layer));
    side.carry_out = static_cast<float*>(states.address_in(states.leaving, layer));
    side.rounded_cell = states.address_in(states.rounded_cells, layer);
    side.last_output = states.address_in(states.last_outputs, layer);
    side.reverse = level.reverse[direction] ? 1 : 0;
  }
  return args;
}

/// The launches of one pass over a level, with the workspace that they share.
class Launches {
 public:
  PerStage<sm90::LayerArgs> stages;

  /// It starts the kernel that fills the workspace, and `window_rows` too if that is defined.
  Launches(const LevelPass& pass, const Activations& activations, std::int64_t table_taps,
           const at::Tensor& window_rows = {})
      : level_(pass.level),
        layout_(level_.layout, pass.operands.input),
        element_(element_of(pass.operands.input)) {
    PerStage<std::int64_t> progress_words{};
    for (int stage = 0; stage < level_.kind->stages; ++stage) {
      stages[stage] = describe_stage(pass, activations, stage, layout_.sequences, table_taps);
      progress_words[stage] = stages[stage].tiling.progress_words();
    }
    // The tables' kernel resets both stages' progress from the last stage's pointer on, so that
    // stage's words come first.
    const std::int64_t table_words = stages[0].tiling.table_words();
    const std::int64_t all_progress = progress_words[0] + progress_words[1];
    workspace_ = allocate({table_words + all_progress}, pass.operands.input, at::kInt);
    stages[0].tables = stages[1].tables = workspace_.data_ptr<std::int32_t>();
    stages[1].progress = stages[1].tables + table_words;
    stages[0].progress = stages[1].progress + progress_words[1];
    if constexpr (kWithHopperKernels) {
      C10_CUDA_CHECK(sm90::launch_tables(stages[level_.last_stage()], all_progress,
                                         static_cast<std::int32_t*>(address(window_rows)),
                                         c10::cuda::getCurrentCUDAStream()));
    }
  }

  void run(int stage, bool backward) const {
    if constexpr (kWithHopperKernels) {
      C10_CUDA_CHECK((backward ? sm90::launch_backward : sm90::launch_forward)(
          stages[stage], level_.kind->rules[stage], element_, c10::cuda::getCurrentCUDAStream()));
    }
  }

 private:
  const Level& level_;
  KernelLayout layout_;
  kernels::Element element_;
  at::Tensor workspace_;
};

at::Tensor with_contiguous_rows(const at::Tensor& steps) {
  constexpr std::int64_t kLongestPitch = 1 << 28;
  const at::Tensor rows = as_matrix(steps);
  const bool fits = rows.stride(1) == 1 && rows.stride(0) < kLongestPitch;
  return as_steps(fits ? rows : rows.clone(at::MemoryFormat::Contiguous), steps);
}

/// What the backward kernels read and fill, beyond what forward's did.
struct BackwardArrays {
  at::Tensor output_grad;                   ///< Its rows are contiguous and evenly spaced.
  PerDirection<at::Tensor> gate_grads{};    ///< For each group.
  PerDirection<at::Tensor> cell_weights{};  ///< Transposed.
  at::Tensor bias_sums{};  ///< Optional rows, one for each tile, whose sum is every bias gradient.
};

/// Turns a stage's arguments for forward into those for backward.
void describe_backward(sm90::LayerArgs& args, const Level& level, int stage,
                       const BackwardArrays& arrays) {
  const bool is_last = stage == level.last_stage();
  const auto second_gates = static_cast<int>(level.padded_gate_rows - level.stage_offsets[1]);
  set_windows(args, level, {second_gates, is_last ? 0 : 1});
  for (int direction = 0; direction < level.directions; ++direction) {
    sm90::Direction& side = args.directions[direction];
    const at::Tensor& gate_grads = arrays.gate_grads[level.group_of(direction)];
    if (is_last || level.kind->is_gru) {
      side.output =
          describe_rows(level.output_part(arrays.output_grad, direction, stage), 0, args.units);
    }
    if (!is_last) {
      side.sources[0] = describe_source(level.gates_from(gate_grads, direction, 1), {},
                                        arrays.cell_weights[direction]);
    }
    side.gate_grads = describe_rows(level.gates_from(gate_grads, direction, stage), 0, args.units);
    if (arrays.bias_sums.defined()) {
      side.bias_grads = describe_rows(
          arrays.bias_sums, direction * level.gate_rows() + level.first_row_of(stage), args.units);
    }
  }
}

at::Tensor allocate_window_rows(const Backward& pass) {
  return allocate({pass.level.directions * pass.level.taps(), pass.operands.tokens()},
                  pass.operands.input, at::kInt);
}

/// Fills `gate_grads` and any `window_rows`, and finds the gradients of the biases.
void find_gate_grads(const Backward& pass, const at::Tensor& output_grad,
                     const PerDirection<at::Tensor>& gate_grads, const at::Tensor& window_rows) {
  const Level& level = pass.level;
  const Backend& backend = backend_of(output_grad);
  BackwardArrays arrays{with_contiguous_rows(output_grad), gate_grads};
  for (int direction = 0; level.has_two_stages() && direction < level.directions; ++direction) {
    const at::Tensor& weight = pass.operands.cell_weights[direction];
    arrays.cell_weights[direction] = backend.transpose(weight, weight.size(0));
  }
  // A first stage's GEMM reads each token's own row, which is the first tap of any window.
  const int table_taps = level.has_two_stages() ? 1 : 0;
  Launches launches(pass, pass.activations, table_taps, window_rows);
  if (pass.wanted.biases) {
    // Every stage has the same tiles.
    const int tiles = launches.stages[0].tiling.paired_tiles();
    arrays.bias_sums =
        allocate({tiles, level.directions * level.gate_rows()}, output_grad, at::kFloat);
  }
  for (int stage = level.last_stage(); stage >= 0; --stage) {
    describe_backward(launches.stages[stage], level, stage, arrays);
    launches.run(stage, /*backward=*/true);
  }
  if (pass.wanted.biases) {
    const at::Tensor all = backend.sum_rows(arrays.bias_sums);
    for (int direction = 0; direction < level.directions; ++direction) {
      pass.grads.biases[direction] =
          subview(all, 0, direction * level.gate_rows(), level.gate_rows());
    }
  }
}

}  // namespace

at::Tensor Forward::fused() const {
  RECORD_FUNCTION("torchqrnn::fused_forward", c10::ArrayRef<const c10::IValue>());
  const int last = level.last_stage();
  PerStage<PerDirection<at::Tensor>> outputs;
  at::Tensor output = allocate_output();
  for (int direction = 0; direction < level.directions; ++direction) {
    outputs[last][direction] = level.output_part(output, direction, last);
    if (level.has_two_stages()) {
      outputs[0][direction] = allocate_cells(direction);
    }
  }
  Launches launches(*this, activations, level.taps());
  for (int stage = 0; stage <= last; ++stage) {
    for (int direction = 0; direction < level.directions; ++direction) {
      launches.stages[stage].directions[direction].output =
          describe_rows(outputs[stage][direction], 0, level.units[stage]);
    }
    launches.run(stage, /*backward=*/false);
  }
  for (int direction = 0; direction < level.directions; ++direction) {
    output_cells(direction, output);
  }
  return output;
}

void Backward::fused(at::Tensor output_grad) const {
  RECORD_FUNCTION("torchqrnn::fused_backward", c10::ArrayRef<const c10::IValue>());
  PerDirection<at::Tensor> gate_grads;
  for (int group = 0; group < level.groups(); ++group) {
    gate_grads[group] = allocate_gate_grads(group);
  }
  if (wanted.any_weight() && prefers_own_weight_grads(*this)) {
    const at::Tensor window_rows = allocate_window_rows(*this);
    find_gate_grads(*this, std::exchange(output_grad, {}), gate_grads, window_rows);
    find_own_weight_grads(*this, window_rows, gate_grads);
  } else {
    find_gate_grads(*this, std::exchange(output_grad, {}), gate_grads, {});
    for (int group = 0; group < level.groups(); ++group) {
      find_weight_grads(group, gate_grads[group]);
    }
  }
  for (int group = 0; group < level.groups(); ++group) {
    add_input_grad(group, std::exchange(gate_grads[group], {}));
  }
}

void Backward::borrow_weight_grads(const at::Tensor& gate_grads) const {
  if (wanted.any_weight()) {
    const at::Tensor window_rows = allocate_window_rows(*this);
    // The constructor launches the kernel that fills `window_rows`. No stage is run.
    const Launches fills_window_rows(*this, activations, /*table_taps=*/0, window_rows);
    find_own_weight_grads(*this, window_rows, {gate_grads});
  }
}

}  // namespace torchqrnn::ops::levels
