#include "ops/layers/stack.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/layers/layer.h"
#include "ops/sequence/history.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {
namespace {

constexpr std::int64_t kLstmGates = 3;

struct LstmWeights {
  at::TensorList weights;
  at::TensorList biases;
  at::TensorList projections;

  std::int64_t count() const { return static_cast<std::int64_t>(weights.size()); }
  c10::SymInt cell_size() const { return weights[0].sym_size(0) / kLstmGates; }

  c10::SymInt output_size() const {
    return projections.empty() ? cell_size() : projections[0].sym_size(0);
  }

  void check(std::int64_t directions) const {
    const auto fits = [&](at::TensorList list) {
      return list.empty() || list.size() == weights.size();
    };
    TORCH_CHECK(count() > 0 && count() % directions == 0 && fits(biases) && fits(projections),
                "weights, biases and projections must hold one tensor per layer and direction");
    for (const at::Tensor& weight : weights) {
      TORCH_CHECK(weight.dim() == 2, "each weight must have 2 dimensions, got ", weight.dim());
    }
  }
};

struct LstmState {
  OptionalTensor h;
  OptionalTensor c;
  OptionalTensor history;
};

/// An unbatched state has no batch dimension.
void check_lstm_state(const LstmState& state, const LstmWeights& weights, const at::Tensor& input,
                      const std::optional<c10::SymInt>& batch, std::int64_t window) {
  const auto check = [&](const char* name, const OptionalTensor& tensor, c10::SymInt size) {
    if (is_given(tensor)) {
      c10::SymDimVector shape{weights.count(), std::move(size)};
      if (batch) {
        shape.insert(shape.begin() + 1, *batch);
      }
      check_state(name, *tensor, shape, input);
    }
  };
  TORCH_CHECK(is_given(state.h) == is_given(state.c), "hx must hold both h_0 and c_0");
  check("h_0", state.h, weights.output_size());
  check("c_0", state.c, weights.cell_size());
  c10::SymInt widest = 0;
  for (const at::Tensor& weight : weights.weights) {
    widest = widest.max(weight.sym_size(1) / window);
  }
  check("history", state.history, widest * (window - 1));
}

/// Never a view, so that detach_() works on it.
at::Tensor joined(const std::vector<at::Tensor>& parts, int dim) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

std::vector<at::Tensor> run_lstm_layers(at::Tensor x, LstmState state,
                                        const OptionalTensor& lengths, const LstmWeights& weights,
                                        LayerOptions options, double dropout,
                                        std::int64_t directions, bool carry_history) {
  if (needs_grad({state.h})) {
    // The sum of nothing gives h_0 a zero gradient, so DistributedDataParallel does not wait for
    // it.
    state.c = *state.c + state.h->narrow(2, 0, 0).sum().to(state.c->scalar_type());
  }
  const auto row = [&](const OptionalTensor& tensor, std::int64_t index) -> OptionalTensor {
    return is_given(tensor) && weights.count() > 1 ? tensor->narrow(0, index, 1) : tensor;
  };
  const bool no_steps = TORCH_GUARD_OR_FALSE(x.sym_size(time_dim(options.batch_first)).sym_eq(0));
  std::vector<at::Tensor> last_outputs;
  std::vector<at::Tensor> last_cells;
  std::vector<at::Tensor> histories;
  for (std::int64_t first = 0; first < weights.count(); first += directions) {
    if (first > 0 && dropout > 0 && options.training) {
      x = at::dropout(x, dropout, true);
    }
    std::vector<at::Tensor> outputs;
    for (std::int64_t index = first; index < first + directions; ++index) {
      options.reverse = index > first;
      OptionalTensor history;
      if (is_given(state.history)) {
        history = layer_history(*state.history, index, options.window, x.sym_size(2));
      }
      const OptionalTensor bias = weights.biases.empty() ? OptionalTensor() : weights.biases[index];
      Pooled pooled =
          layer(x, weights.weights[index], bias, row(state.c, index), history, lengths, options);
      if (!weights.projections.empty()) {
        const at::Tensor& projection = weights.projections[index];
        pooled.output = linear_map(pooled.output, projection, {}, Precision::OfLstm);
        const at::Tensor none = pooled.output.new_zeros_symint(
            {1, pooled.last_cell.sym_size(1), projection.sym_size(0)});
        pooled.last_output = last_step(transpose_if(options.batch_first, pooled.output), none,
                                       lengths, options.reverse);
      }
      if (no_steps && is_given(state.h)) {
        pooled.last_output =
            pooled.last_output + row(state.h, index)->to(pooled.output.scalar_type());
      }
      if (carry_history) {
        histories.push_back(flatten_history(
            latest_inputs(x, history, lengths, options.window, false, options.batch_first)));
      }
      last_cells.push_back(pooled.last_cell.to(pooled.output.scalar_type()));
      last_outputs.push_back(std::move(pooled.last_output));
      outputs.push_back(std::move(pooled.output));
    }
    x = joined(outputs, 2);
  }
  std::vector<at::Tensor> results{std::move(x), joined(last_outputs, 0), joined(last_cells, 0)};
  if (carry_history) {
    results.push_back(join_histories(histories));
  }
  return results;
}

}  // namespace

std::vector<at::Tensor> lstm_stack(const at::Tensor& input, const OptionalTensor& h_0,
                                   const OptionalTensor& c_0, const OptionalTensor& history,
                                   const OptionalTensor& lengths, at::TensorList weights,
                                   at::TensorList biases, at::TensorList projections,
                                   std::int64_t window, double dropout, double zoneout,
                                   bool training, bool bidirectional, bool batch_first,
                                   bool carry_history) {
  const LstmWeights all{weights, biases, projections};
  const std::int64_t directions = bidirectional ? 2 : 1;
  all.check(directions);
  check_positive("window", window);
  check_probability("dropout", dropout);
  // nn.LSTM raises ValueError for these two, and programs may catch it.
  TORCH_CHECK_VALUE(input.scalar_type() == weights[0].scalar_type() || is_autocast(input),
                    "input must have the weights' dtype, ", dtype_name(weights[0].scalar_type()),
                    ", got ", dtype_name(input.scalar_type()));
  TORCH_CHECK_VALUE(input.dim() == 2 || input.dim() == 3,
                    "input must have 2 dimensions (unbatched) or 3, got ", input.dim());
  TORCH_CHECK(!bidirectional || !(carry_history || is_given(history)),
              "a bidirectional stack cannot carry a history");
  const bool batched = input.dim() == 3;
  LstmState state{h_0, c_0, history};
  check_lstm_state(state, all, input,
                   batched ? std::optional(input.sym_size(batch_dim(batch_first))) : std::nullopt,
                   window);
  const LayerOptions options{window, kLstmGates, zoneout, training, false, batched && batch_first,
                             true};
  if (batched) {
    return run_lstm_layers(input, std::move(state), lengths, all, options, dropout, directions,
                           carry_history);
  }
  for (OptionalTensor* part : {&state.h, &state.c, &state.history}) {
    if (is_given(*part)) {
      *part = (*part)->unsqueeze(1);
    }
  }
  std::vector<at::Tensor> results =
      run_lstm_layers(input.unsqueeze(1), std::move(state), lengths, all, options, dropout,
                      directions, carry_history);
  results[0] = results[0].squeeze(1);
  for (std::size_t part = 1; part < results.size(); ++part) {
    results[part] = results[part].squeeze(1).clone();
  }
  return results;
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  define_composite(library,
                   "_lstm_stack(Tensor input, Tensor? h_0, Tensor? c_0, Tensor? history, "
                   "Tensor? lengths, Tensor[] weights, Tensor[] biases, Tensor[] projections, "
                   "int window, float dropout, float zoneout, bool training, bool bidirectional, "
                   "bool batch_first, bool carry_history) -> Tensor[]",
                   TORCH_FN(lstm_stack));
}

}  // namespace torchqrnn::ops
