// The step and the small path: they describe a whole call to the kernels in kernels/cuda/stack.
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/cuda/stack/launch.h"
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

namespace stack = kernels::cuda::stack;

static_assert(kMaxLayers <= stack::kMaxLayers);

int as_int(std::int64_t size) {
  return static_cast<int>(size);
}

/// The arguments that forward and backward share. It holds the memory that they point to.
class StackLaunch {
 public:
  explicit StackLaunch(Execution& execution) : steps_(execution.call.layout, execution.call.input) {
    const Call& call = execution.call;
    const Level& first = execution.levels[0];
    const cudaDeviceProp& card = *at::cuda::getCurrentDeviceProperties();
    const ScanOptions options = first.scan_options(0);
    const int across = as_int(call.input.size(1));
    const int width = as_int(first.directions * first.width());
    args.sequences = steps_.sequences;
    args.step_rows = call.layout.batch_first ? 1 : across;
    args.batch_rows = call.layout.batch_first ? across : 1;
    args.sequence_count = as_int(args.sequences.count());
    args.depth = as_int(std::ssize(execution.levels));
    args.directions = first.directions;
    args.stage_count = first.kind->stages;
    args.padded_cells = as_int(first.padded_cells);
    args.padded_gate_rows = as_int(first.padded_gate_rows);
    args.blocks = first.path == Path::Step ? stack::kResidentBlocks * card.multiProcessorCount
                                           : small_blocks(call.input.device().index());
    args.gate_scale = options.gate_scale;
    args.inverse_gate_scale = options.inverse_gate_scale();
    args.forget_sign = options.forget_sign();
    args.dropout_scale = dropout_scale(call.dropout);
    args.tiling =
        stack::tile_batch({args.sequences.steps, args.sequence_count, args.sequences.is_ragged()});

    for (int stage = 0; stage < args.stage_count; ++stage) {
      const States& states = execution.states[stage];
      // A GRU's output has the first stage's cells after the second one's. An LSTM's lacks them.
      const int cells_column = first.kind->is_gru ? as_int(first.units[1]) : -1;
      args.stages[stage] = {first.kind->rules[stage].number,
                            as_int(first.units[stage]),
                            as_int(first.first_gate(0, stage)),
                            stage == first.last_stage() ? 0 : cells_column,
                            address(states.first_cells),
                            address(states.entering),
                            address(states.leaving),
                            address(states.rounded_cells),
                            address(states.last_outputs)};
    }
    for (int depth = 0; depth < args.depth; ++depth) {
      describe_level(execution.forward(depth), args.levels[depth]);
    }
    args.levels[args.depth] = {.features = width, .padded_features = width};

    // If the second tile starts with a new sequence, so do all, and no cell passes between tiles.
    if (args.tiling.is_linked(1)) {
      lookback_ = allocate({args.lookback_words()}, call.input, at::kInt);
      args.lookback = static_cast<unsigned*>(address(lookback_));
    }
    C10_CUDA_CHECK(stack::find_counters(call.input.device().index(),
                                        c10::cuda::getCurrentCUDAStream(), args.counters));
    if (args.counters.drawn == nullptr) {
      counters_ = allocate({2}, call.input, at::kInt).zero_();
      args.counters = {static_cast<unsigned*>(address(counters_, 0)),
                       static_cast<unsigned*>(address(counters_, 1))};
    }
  }

  stack::Args args;

 private:
  void describe_level(const Forward& pass, stack::Level& sizes) {
    const Level& level = pass.level;
    const Operands& operands = pass.operands;
    const Activations& activations = pass.activations;
    sizes = {address(operands.input), static_cast<std::uint8_t*>(address(operands.dropout_mask)),
             as_int(level.features),  as_int(level.padded_features),
             as_int(level.window),    as_int(level.group_gate_rows())};
    for (int direction = 0; direction < level.directions; ++direction) {
      const int group = level.group_of(direction);
      const at::Tensor& weight = operands.weights[group];
      stack::Layer& layer = args.layers[level.layer(direction)];
      layer.weights[0] = address(weight, level.first_gate(direction) * weight.size(1));
      layer.weights[1] = address(operands.cell_weights[direction]);
      layer.histories[0] = address(operands.histories[direction]);
      layer.histories[1] = address(activations.first_cells[direction]);
      layer.cells = address(activations.cells[direction]);
      layer.gates = address(activations.gates[group], level.first_gate(direction));
      layer.reverse = level.reverse[direction] ? 1 : 0;
      pass.describe_bias_terms(layer.biases, direction);
      for (int stage = 0; stage < level.kind->stages; ++stage) {
        const at::Tensor& checkpoints = activations.checkpoints[stage];
        layer.masks[stage] =
            static_cast<std::uint8_t*>(address(operands.zoneout_masks[stage][direction]));
        layer.checkpoints[stage] = static_cast<float*>(
            address(checkpoints, checkpoints.numel() / level.directions * direction));
      }
    }
  }

  KernelLayout steps_;
  at::Tensor lookback_;
  at::Tensor counters_;
};

/// Returns the steps as a matrix whose elements the kernel's 32-bit indices reach.
at::Tensor with_near_rows(const at::Tensor& steps) {
  const at::Tensor rows = as_matrix(steps);
  const std::int64_t extent = rows.size(0) * rows.stride(0) + rows.size(1) * rows.stride(1);
  return extent <= std::numeric_limits<int>::max() ? rows : rows.contiguous();
}

void allocate_parameter_grads(const Call& call, const Level& level, const Wanted& wanted,
                              Grads& grads, stack::Args& args) {
  const auto allocate_for = [&](const at::Tensor& parameter, at::Tensor& grad) {
    grad = allocate(parameter.sizes(), parameter, mixed_type(parameter, level));
    return mixed(grad);
  };
  for (int direction = 0; direction < level.directions; ++direction) {
    const std::size_t layer = level.layer(direction);
    for (int stage = 0; stage < 2; ++stage) {
      if (wanted.weights[stage]) {
        args.layers[layer].weight_grads[stage] =
            allocate_for(call.weights[2 * layer + stage], grads.weights[stage][direction]);
      }
    }
    for (std::size_t term = 0; wanted.biases && term < call.bias_terms(); ++term) {
      args.layers[layer].bias_grads[term] = allocate_for(
          call.biases_of(layer)[term], (term == 0 ? grads.biases : grads.second_biases)[direction]);
    }
  }
}

}  // namespace

int small_blocks(at::DeviceIndex device) {
  static std::array<c10::once_flag, C10_COMPILE_TIME_MAX_GPUS> asked;
  static std::array<int, C10_COMPILE_TIME_MAX_GPUS> blocks;
  c10::call_once(asked.at(device), [&] {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(
        stack::count_small_blocks(*at::cuda::getDeviceProperties(device), blocks[device]));
  });
  return blocks[device];
}

at::Tensor forward_in_one_launch(Execution& execution) {
  const std::size_t depths = execution.levels.size();
  const bool is_step = execution.levels[0].path == Path::Step;
  RECORD_FUNCTION(is_step ? "torchqrnn::step_forward" : "torchqrnn::small_forward",
                  c10::ArrayRef<const c10::IValue>());
  const at::Tensor& input = execution.call.input;
  execution.prepare_operands(0, depths, input);
  // The kernel writes all of these, with their padding, on its way to the output.
  const auto allocate_steps = [&](std::int64_t features) {
    return allocate({input.size(0), input.size(1), features}, input, execution.call.dtype);
  };
  for (std::size_t depth = 0; depth < depths; ++depth) {
    const Level& level = execution.levels[depth];
    Activations& activations = execution.activations[depth];
    if (depth > 0) {
      execution.operands[depth].input = allocate_steps(level.padded_features);
    }
    for (int direction = 0; level.has_two_stages() && direction < level.directions; ++direction) {
      activations.cells[direction] = allocate_steps(level.padded_cells);
    }
    for (int group = 0; level.training && group < level.groups(); ++group) {
      activations.gates[group] =
          allocate({input.size(0) * input.size(1), level.group_gate_rows()}, input, level.dtype);
    }
    execution.forward(depth).allocate_checkpoints();
  }
  at::Tensor output = execution.forward(depths - 1).allocate_output();
  StackLaunch launch(execution);
  launch.args.levels[depths].input = address(output);
  C10_CUDA_CHECK((is_step ? stack::launch_step : stack::launch_forward)(
      launch.args, element_of(output), c10::cuda::getCurrentCUDAStream()));
  return output;
}

void backward_in_one_launch(Execution& execution, const at::Tensor& output_grad,
                            c10::ArrayRef<Wanted> wanted, std::size_t lowest,
                            PerLevel<Grads>& grads) {
  RECORD_FUNCTION("torchqrnn::small_backward", c10::ArrayRef<const c10::IValue>());
  execution.prepare_operands(0, execution.levels.size(), execution.call.input);
  StackLaunch launch(execution);
  stack::Args& args = launch.args;
  stack::Grads described{.lowest = static_cast<int>(lowest),
                         .wants_first_cells = wanted[0].cells ? 1 : 0};
  std::int64_t sums = 0;
  for (int depth = described.lowest; depth < args.depth; ++depth) {
    if (wanted[depth].weights[0] || wanted[depth].weights[1] || wanted[depth].biases) {
      allocate_parameter_grads(execution.call, execution.levels[depth], wanted[depth], grads[depth],
                               args);
      const int tiles = args.source(depth, 0).weight_tiles() + args.source(depth, 1).weight_tiles();
      described.weights[depth] =
          stack::tile_weights(args.directions * tiles, args.tiling, args.blocks);
      sums = std::max(sums, described.weights[depth].sums());
    }
  }
  const Level& first = execution.levels[0];
  const at::Tensor& input = execution.operands[0].input;
  const std::int64_t tokens = execution.operands[0].tokens();
  if (wanted[0].input) {
    grads[0].input = allocate({tokens, first.padded_features}, input, grads[0].input_type);
  }
  const at::Tensor rows = output_grad.defined() ? with_near_rows(output_grad) : output_grad;
  if (rows.defined()) {
    described.output = {address(rows), rows.stride(0), 0, rows.stride(1)};
  }
  const at::Tensor partial_sums = allocate({sums}, input, at::kFloat);
  const at::Tensor gate_grads =
      allocate({args.depth > 1 ? 2 : 1, first.directions, tokens, first.padded_gate_rows}, input);
  described.input = mixed(grads[0].input);
  described.gates = address(gate_grads);
  described.layer_gates = gate_grads.stride(1);
  described.partial_sums = static_cast<float*>(address(partial_sums));
  C10_CUDA_CHECK(stack::launch_backward(args, described, element_of(input),
                                        c10::cuda::getCurrentCUDAStream()));
}

}  // namespace torchqrnn::ops::levels
