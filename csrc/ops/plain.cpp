#include "ops/plain.h"

#include "ops/levels/call.h"
#include "ops/linear.h"
#include "ops/sequence/window.h"

namespace torchqrnn::ops {
namespace {

std::tuple<at::Tensor, at::Tensor> public_pool(const at::Tensor& gates, const OptionalTensor& cell,
                                               const OptionalTensor& lengths,
                                               std::int64_t gate_count, double zoneout,
                                               bool training, bool reverse, bool batch_first) {
  if (is_given(lengths)) {
    inspected_lengths(*lengths, gates, batch_first, "lengths");
  }
  return pool({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, gates, cell,
              kind_with_gates(gate_count).name, zoneout, training);
}

/// Torch's scaled_dot_product_attention would pick kernels that have neither second derivatives nor
/// forward-mode AD. The layout is the memory's.
at::Tensor attention(const SequenceLayout& layout, const at::Tensor& query,
                     const at::Tensor& memory) {
  const at::Tensor steps = layout.swap(memory);
  const at::Tensor values = zero_padding(layout, steps).transpose(0, 1);
  at::Tensor scores = (layout.batch_first ? query : query.transpose(0, 1)).bmm(values.mT());
  if (layout.has_padding()) {
    // An empty memory stays unmasked: its softmax must not be NaN, and its values are zero.
    const at::Tensor is_valid = step_numbers(steps) < sequence_lengths(layout, steps).clamp_min(1);
    scores = scores.where(is_valid.t().unsqueeze(1), -std::numeric_limits<double>::infinity());
  }
  const at::Tensor sums = scores.softmax(2).bmm(values);
  return layout.batch_first ? sums : sums.transpose(0, 1);
}

/// Saves the caller's memory, and computes the attention again in backward. Autograd would save the
/// masked or cast copy instead, and so one more copy of the memory for each step that is decoded.
struct RecomputedAttention : torch::autograd::Function<RecomputedAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& memory, const SequenceLayout& layout) {
    context->save_for_backward({query, memory, layout.lengths.value_or(at::Tensor())});
    context->saved_data["batch_first"] = layout.batch_first;
    // A view that is made in here could not be changed in place.
    return attention(layout, query, memory).clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const SequenceLayout layout{.lengths = if_defined(saved[2]),
                                .batch_first = context->saved_data["batch_first"].toBool()};
    const at::ScalarType dtype = grads[0].scalar_type();
    return recomputed_grads({saved[0], saved[1], at::Tensor()}, grads, [&](const auto& inputs) {
      return variable_list{attention(layout, inputs[0].to(dtype), inputs[1].to(dtype))};
    });
  }
};

}  // namespace

at::Tensor draw_mask(const at::Tensor& like, const at::Tensor& steps, const c10::SymInt& units,
                     double chance, const std::optional<at::Generator>& generator) {
  return like.new_empty_symint({steps.sym_size(0), steps.sym_size(1), units}, at::kBool)
      .bernoulli_(chance, generator);
}

at::Tensor dropout(const at::Tensor& output, const LoopOptions& options) {
  if (!options.training || options.dropout == 0) {
    return output;
  }
  const at::Tensor mask =
      draw_mask(output, output, output.sym_size(2), 1 - options.dropout, options.generator);
  return at::native_dropout_backward(output, mask, levels::dropout_scale(options.dropout));
}

std::tuple<at::Tensor, at::Tensor> pool(const SequenceLayout& layout, const at::Tensor& gates,
                                        const OptionalTensor& cell, std::string_view pooling,
                                        double zoneout, bool training) {
  const Kind& kind = kind_named(pooling);
  TORCH_CHECK_VALUE(!kind.is_lstm, "pooling must be a name such as 'fo', got '", pooling, "'");
  check_probability("zoneout", zoneout);
  check_sequence("gates", gates);
  layout.check(gates);
  const c10::SymInt units = gates.sym_size(2) / kind.rules[0].gates;
  check_cell("hidden", cell, layout.sequences(gates), units, gates);
  ScanInputs inputs{.x = gates, .cell = cast_if_given(cell, at::toOpMathType(gates.scalar_type()))};
  if (training && zoneout > 0) {
    inputs.mask = draw_mask(gates, gates, units, 1 - zoneout);
  }
  const ScanOutputs results = scan(layout, inputs, {kind.rules[0], training ? 1 : 1 - zoneout});
  return {std::get<0>(results), std::get<1>(results)};
}

DecoderResult run_decoder_layers(const at::Tensor& input, Layers layers, at::TensorList conditions,
                                 const StackState& state, bool batch_first,
                                 const LoopOptions& options) {
  const SequenceLayout layout{.batch_first = batch_first};
  at::Tensor features = input;
  at::Tensor gates;
  std::vector<at::Tensor> cells;
  std::vector<at::Tensor> histories;
  for (std::int64_t index = 0; index < std::ssize(layers); ++index) {
    const Layer& layer = layers[index];
    const OptionalTensor history =
        is_given(state.history)
            ? layer_history(*state.history, index, layer.window, layer.input_size())
            : OptionalTensor();
    histories.push_back(flatten_history(next_history(layout, features, history, layer.window)));
    gates = linear_map(linear_input(layout, features, history, layer.window), layer.weights[0],
                       levels::entry(layer.biases, 0), Precision::OfLinear) +
            conditions.at(index).unsqueeze(layout.time_dim());
    const auto [output, cell] =
        pool(layout, gates.narrow(2, 0, layer.kind->rows(0, fixed_size(layer.weights[0], 0) / 3)),
             is_given(state.cell) ? (*state.cell)[index] : at::Tensor(), layer.kind->name,
             layer.zoneout, layer.training);
    cells.push_back(cell);
    features =
        index + 1 < std::ssize(layers) || options.feeds_more ? dropout(output, options) : output;
  }
  return {{features, {{at::cat(cells)}, join_histories(histories)}}, gates};
}

at::Tensor decoder_summaries(const at::Tensor& input, const at::Tensor& memory,
                             const at::Tensor& encoder_final, const OptionalTensor& weight,
                             std::int64_t layers, std::int64_t memory_size, bool batch_first) {
  check_sequence("input", input);
  check_sequence("memory", memory, memory_size);
  check_floating("encoder_final", encoder_final);
  if (is_given(weight)) {
    check_matches_weight("input", input, *weight);
    check_matches_weight("memory", memory, *weight);
  }
  const SequenceLayout layout{.batch_first = batch_first};
  const c10::SymInt batch = layout.rows(input);
  TORCH_CHECK(layout.rows(memory) == batch, "memory must have a batch of ", batch,
              " like the input, got shape ", memory.sym_sizes());
  if (encoder_final.dim() == 3 && memory_size % 2 == 0 && encoder_final.sym_size(0) / 2 == layers) {
    check_state("encoder_final", encoder_final, {c10::SymInt(layers) * 2, batch, memory_size / 2},
                input);
    return at::cat({encoder_final.slice(0, 0, std::nullopt, 2),
                    encoder_final.slice(0, 1, std::nullopt, 2)},
                   2)
        .to(input.scalar_type());
  }
  check_state("encoder_final", encoder_final, {layers, batch, memory_size}, input);
  return encoder_final.to(input.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& memory, const OptionalTensor& lengths,
                  bool batch_first) {
  check_sequence("query", query);
  check_sequence("memory", memory, query.sym_size(2));
  const SequenceLayout layout{.lengths = lengths, .batch_first = batch_first};
  layout.check(memory);
  const bool copies = layout.has_padding() || is_autocast(memory);
  if (copies && needs_grad({query, memory}) && is_concrete(query) && is_concrete(memory) &&
      !is_transformed({query, memory}) && (!is_given(lengths) || is_concrete(*lengths))) {
    return RecomputedAttention::apply(query, memory, layout);
  }
  return attention(layout, query, memory);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "pool", TORCH_FN(public_pool));
  implement_composite(library, "_sequence_pool", TORCH_FN(WithLayout<pool>::kernel));
  implement_composite(library, "_decoder_summaries", TORCH_FN(decoder_summaries));
  implement_composite(library, "_attend", TORCH_FN(attend));
}

}  // namespace torchqrnn::ops
