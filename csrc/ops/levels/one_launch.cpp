#include "ops/levels/one_launch.h"

#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/CallOnce.h>

#include "kernels/cuda/stack/launch.h"
#include "ops/levels/operands.h"

namespace torchqrnn::ops::levels {
namespace {

namespace stack = kernels::cuda::stack;

static_assert(kMostLayers <= stack::kMaxLayers);

int as_int(std::int64_t size) {
  return static_cast<int>(size);
}

class StackLaunch {
 public:
  StackLaunch(const Call& call, const Levels& levels, const StageStates& states)
      : steps_(call.layout, call.input) {
    const Level& first = levels[0];
    const cudaDeviceProp& card = *at::cuda::getCurrentDeviceProperties();
    const ScanOptions options = first.scan_options(0);
    const int across = as_int(call.input.size(1));
    const int width = as_int(first.directions * first.width());
    args.sequences = steps_.sequences;
    args.step_rows = call.layout.batch_first ? 1 : across;
    args.batch_rows = call.layout.batch_first ? across : 1;
    args.sequence_count = as_int(args.sequences.count());
    args.depth = as_int(std::ssize(levels));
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
      const States& own = states[stage];
      const int shown = first.kind->is_gru ? as_int(first.output_units()) : -1;
      args.stages[stage] = {first.kind->rules[stage].number,
                            as_int(first.stages[stage].units),
                            as_int(first.stages[stage].first_gate),
                            stage == first.last_stage() ? 0 : shown,
                            address(own.first_cells),
                            address(own.entering),
                            address(own.leaving),
                            address(own.rounded_cells),
                            address(own.last_outputs)};
    }
    for (int depth = 0; depth < args.depth; ++depth) {
      const Level& level = levels[depth];
      args.levels[depth] = {
          address(level.input),   static_cast<const std::uint8_t*>(address(level.dropout_mask)),
          as_int(level.features), as_int(level.padded_features),
          as_int(level.window),   as_int(level.group_size * level.padded_gate_rows)};
      for (int direction = 0; direction < level.directions; ++direction) {
        describe_layer(level, direction);
      }
    }
    args.levels[args.depth] = {.features = width, .padded_features = width};
    // If the second tile starts with a sequence, so do all.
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
  void describe_layer(const Level& level, int direction) {
    const std::size_t row = level.row + direction;
    const at::Tensor& weight = level.weights[level.group_of(direction)];
    const Cells& cells = level.cells[direction];
    stack::Layer& layer = args.layers[row];
    layer.weights[0] = address(weight, level.first_gate(direction) * weight.size(1));
    layer.weights[1] = address(cells.weight);
    layer.histories[0] = address(level.histories[direction]);
    layer.histories[1] = address(cells.first);
    layer.cells = address(cells.steps);
    layer.gates = address(level.gates[level.group_of(direction)], level.first_gate(direction));
    layer.reverse = level.reverse[direction] ? 1 : 0;
    describe_bias_terms(layer.biases, level, direction);
    for (int stage = 0; stage < level.kind->stages; ++stage) {
      const Stage& own = level.stages[stage];
      layer.masks[stage] = static_cast<const std::uint8_t*>(address(own.masks[direction]));
      layer.checkpoints[stage] = static_cast<float*>(
          address(own.checkpoints, own.checkpoints.numel() / level.directions * direction));
    }
  }

  KernelLayout steps_;
  at::Tensor lookback_;
  at::Tensor counters_;
};

/// A matrix whose elements the kernel's 32-bit indices reach.
at::Tensor with_near_rows(const at::Tensor& steps) {
  const at::Tensor rows = rows_of(steps);
  const std::int64_t extent = rows.size(0) * rows.stride(0) + rows.size(1) * rows.stride(1);
  return extent <= std::numeric_limits<int>::max() ? rows : rows.contiguous();
}

/// What the kernel writes on its way to the output.
void allocate_results(const Call& call, Level& level) {
  const at::Tensor& input = call.input;
  const auto steps = [&](std::int64_t features) {
    return allocate({input.size(0), input.size(1), features}, input, level.dtype);
  };
  if (level.row > 0) {
    level.input = steps(level.padded_features);
  }
  for (int direction = 0; level.has_two_stages() && direction < level.directions; ++direction) {
    level.cells[direction].steps = steps(level.padded_cells);
  }
  for (int group = 0; call.trains() && group < level.groups(); ++group) {
    level.gates[group] =
        allocate({input.size(0) * input.size(1), level.group_size * level.padded_gate_rows}, input,
                 level.dtype);
  }
  if (call.trains()) {
    allocate_checkpoints(level, input);
  }
}

void allocate_parameter_grads(const Call& call, const Level& level, const Wanted& wanted,
                              Grads& grads, stack::Args& args) {
  const auto room_for = [&](const at::Tensor& parameter, at::Tensor& grad) {
    grad = allocate(parameter.sizes(), parameter, mixed_type(parameter, level));
    return mixed(grad);
  };
  for (int direction = 0; direction < level.directions; ++direction) {
    const std::size_t row = level.row + direction;
    stack::Layer& layer = args.layers[row];
    for (int stage = 0; stage < 2; ++stage) {
      if (wanted.weights[stage]) {
        layer.weight_grads[stage] =
            room_for(call.weights[2 * row + stage], grads.weights[stage][direction]);
      }
    }
    for (std::size_t term = 0; wanted.biases && term < call.bias_terms(); ++term) {
      layer.bias_grads[term] = room_for(call.biases_of(row)[term],
                                        (term == 0 ? grads.biases : grads.addends)[direction]);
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

at::Tensor forward_in_one_launch(const Call& call, Levels& levels, const StageStates& states) {
  const bool is_step = levels[0].path == Path::Step;
  RECORD_FUNCTION(is_step ? "torchqrnn::step_forward" : "torchqrnn::small_forward",
                  c10::ArrayRef<const c10::IValue>());
  for (Level& level : levels) {
    allocate_results(call, level);
  }
  stage_operands(levels, call, call.input);
  at::Tensor output = allocate_output(levels.back());
  StackLaunch launch(call, levels, states);
  launch.args.levels[levels.size()].input = address(output);
  C10_CUDA_CHECK((is_step ? stack::launch_step : stack::launch_forward)(
      launch.args, element_of(output), c10::cuda::getCurrentCUDAStream()));
  return output;
}

void backward_in_one_launch(const Call& call, Levels& levels, const at::Tensor& output_grad,
                            const StageStates& states, c10::ArrayRef<Wanted> wanted,
                            std::size_t lowest, c10::SmallVectorImpl<Grads>& grads) {
  RECORD_FUNCTION("torchqrnn::small_backward", c10::ArrayRef<const c10::IValue>());
  stage_operands(levels, call, call.input);
  StackLaunch launch(call, levels, states);
  const stack::Args& args = launch.args;
  stack::Grads own{.lowest = static_cast<int>(lowest),
                   .wants_first_cells = wanted[0].cells ? 1 : 0};
  std::int64_t sums = 0;
  for (int depth = own.lowest; depth < args.depth; ++depth) {
    if (wanted[depth].weights[0] || wanted[depth].weights[1] || wanted[depth].biases) {
      allocate_parameter_grads(call, levels[depth], wanted[depth], grads[depth], launch.args);
      const int tiles = args.source(depth, 0).weight_tiles() + args.source(depth, 1).weight_tiles();
      own.weights[depth] = stack::tile_weights(args.directions * tiles, args.tiling, args.blocks);
      sums = std::max(sums, own.weights[depth].sums());
    }
  }
  const Level& first = levels[0];
  if (wanted[0].input) {
    grads[0].input =
        allocate({first.rows(), first.padded_features}, first.input, grads[0].input_type);
  }
  const at::Tensor rows = output_grad.defined() ? with_near_rows(output_grad) : output_grad;
  const at::Tensor partial_sums = allocate({sums}, first.input, at::kFloat);
  const at::Tensor gates =
      allocate({levels.size() > 1 ? 2 : 1, first.directions, first.rows(), first.padded_gate_rows},
               first.input);
  if (rows.defined()) {
    own.output = {address(rows), rows.stride(0), 0, rows.stride(1)};
  }
  own.input = mixed(grads[0].input);
  own.gates = address(gates);
  own.layer_gates = gates.stride(1);
  own.partial_sums = static_cast<float*>(address(partial_sums));
  C10_CUDA_CHECK(
      stack::launch_backward(args, own, element_of(gates), c10::cuda::getCurrentCUDAStream()));
}

}  // namespace torchqrnn::ops::levels
