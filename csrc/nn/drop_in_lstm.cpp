#include <torch/nn/init.h>
#include <torchqrnn/nn/drop_in_lstm.h>

#include <cmath>

#include "nn/arguments.h"
#include "nn/printing.h"

namespace torchqrnn {
namespace {

const ops::Kind& kind_of(const DropInLSTMOptions& options) {
  return ops::kind_named(options.stages() == 2 ? "two_stages" : "lstm");
}

}  // namespace

DropInLSTMOptions::DropInLSTMOptions(const torch::nn::LSTMOptions& lstm)
    : input_size_(lstm.input_size()),
      hidden_size_(lstm.hidden_size()),
      num_layers_(lstm.num_layers()),
      bias_(lstm.bias()),
      batch_first_(lstm.batch_first()),
      dropout_(lstm.dropout()),
      bidirectional_(lstm.bidirectional()),
      proj_size_(lstm.proj_size()) {}

DropInLSTMImpl::DropInLSTMImpl(const DropInLSTMOptions& options)
    : options(options),
      options_base(torch::nn::detail::RNNOptionsBase(torch::kLSTM, options.input_size(),
                                                     options.hidden_size())
                       .num_layers(options.num_layers())
                       .bias(options.bias())
                       .batch_first(options.batch_first())
                       .dropout(options.dropout())
                       .bidirectional(options.bidirectional())
                       .proj_size(options.proj_size())) {
  if (options.dropout() > 0 && options.num_layers() == 1) {
    TORCH_WARN("dropout acts between layers, so it does nothing with num_layers=1");
  }
  DropInLSTMImpl::reset();
}

void DropInLSTMImpl::reset() {
  const std::int64_t units = options.hidden_size();
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", units);
  ops::check_positive("num_layers", options.num_layers());
  ops::check_positive("window", options.window());
  TORCH_CHECK_VALUE(options.stages() == 1 || options.stages() == 2, "stages must be 1 or 2, got ",
                    options.stages());
  ops::check_probability("dropout", options.dropout());
  ops::check_probability("zoneout", options.zoneout());
  TORCH_CHECK_VALUE(options.proj_size() >= 0 && options.proj_size() < units,
                    "proj_size must be in [0, ", units, "), got ", options.proj_size());
  TORCH_CHECK_VALUE(options.bias() || options.forget_bias() == 0,
                    "forget_bias needs bias to be true, got false");

  const int directions = options.bidirectional() ? 2 : 1;
  const std::int64_t outputs = options.proj_size() > 0 ? options.proj_size() : units;
  for (std::int64_t row = 0; row < options.num_layers() * directions; ++row) {
    const std::int64_t features = row < directions ? options.input_size() : outputs * directions;
    for (const auto& [name, shape] : kind_of(options).parameter_shapes(
             options.window() * features, units, options.proj_size(), options.bias())) {
      register_parameter(
          c10::str(name, "_l", row / directions, row % directions == 0 ? "" : "_reverse"),
          torch::empty(shape));
    }
  }
  reset_parameters();
}

void DropInLSTMImpl::reset_parameters() {
  const torch::NoGradGuard no_grad;
  const std::int64_t units = options.hidden_size();
  const double bound = 1 / std::sqrt(static_cast<double>(units));
  for (auto& parameter : parameters_) {
    parameter->uniform_(-bound, bound);
    if (parameter.key().starts_with("bias_ih")) {
      const at::Tensor forget = parameter->narrow(0, units, units);
      if (options.stages() == 2) {
        // So that some cells copy the input and others remember.
        forget.add_(torch::linspace(-3, 3, units, forget.device()));
      }
      forget.add_(options.forget_bias());
    }
  }
}

void DropInLSTMImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "DropInLSTM")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("num_layers", options.num_layers(), 1)
      .add("bias", options.bias(), true)
      .add("batch_first", options.batch_first(), false)
      .add("dropout", options.dropout(), 0)
      .add("bidirectional", options.bidirectional(), false)
      .add("proj_size", options.proj_size(), 0)
      .add("stages", options.stages(), 1)
      .add("window", options.window(), 1)
      .add("zoneout", options.zoneout(), 0)
      .add("forget_bias", options.forget_bias(), 0);
}

std::vector<at::Tensor> DropInLSTMImpl::run(const ops::Batch& batch, const State& hx,
                                            const at::Tensor& history, bool carry_history) const {
  const auto& [h, c] = hx;
  if (options.stages() == 1 && h.requires_grad() && !c.requires_grad()) {
    std::call_once(warnings_->ignored_h, [] {
      TORCH_WARN("DropInLSTM ignores h_0, which requires a gradient while c_0 does not. ",
                 "To condition it on something, pass that as c_0, or set stages to 2.");
    });
  }
  if (c.defined() && options.window() > 1 && !carry_history) {
    std::call_once(warnings_->lost_history, [] {
      TORCH_WARN("With window > 1, (h, c) is not DropInLSTM's whole state: each call's window ",
                 "starts from zeros. Use forward_with_history to continue a sequence exactly.");
    });
  }
  c10::SmallVector<ops::Layer, 4> layers;
  for (const auto& parameter : parameters_) {
    if (parameter.key().starts_with("weight_ih")) {
      layers.push_back({&kind_of(options), options.window(), parameter.key().ends_with("_reverse"),
                        options.zoneout(), is_training()});
    }
    // A subclass may have others.
    if (ops::is_layer_parameter(parameter.key())) {
      layers.back().with(parameter.key(), parameter.value());
    }
  }
  return ops::as_list(ops::stack(
      batch, layers, {{ops::if_defined(c), ops::if_defined(h)}, ops::if_defined(history)},
      carry_history ? ops::StateForm::WithHistory : ops::StateForm::Cells,
      {.bidirectional = options.bidirectional(),
       .dropout = options.dropout(),
       .training = is_training()}));
}

std::tuple<at::Tensor, DropInLSTMImpl::State> DropInLSTMImpl::forward(
    const at::Tensor& input, const std::optional<State>& hx, const at::Tensor& lengths,
    const at::Tensor& resets) {
  const std::vector<at::Tensor> results =
      run(detail::as_batch(input, lengths, resets, options.batch_first()), hx.value_or(State()), {},
          false);
  return {results[0], {results[1], results[2]}};
}

std::tuple<PackedSequence, DropInLSTMImpl::State> DropInLSTMImpl::forward_with_packed_input(
    const PackedSequence& input, const std::optional<State>& hx) {
  const std::vector<at::Tensor> results =
      run(detail::as_batch(input), hx.value_or(State()), {}, false);
  return {detail::with_data(input, results[0]), {results[1], results[2]}};
}

std::tuple<at::Tensor, DropInLSTMImpl::StateWithHistory> DropInLSTMImpl::forward_with_history(
    const at::Tensor& input, const std::optional<StateWithHistory>& hx, const at::Tensor& lengths,
    const at::Tensor& resets) {
  const auto [h, c, history] = hx.value_or(StateWithHistory());
  const std::vector<at::Tensor> results =
      run(detail::as_batch(input, lengths, resets, options.batch_first()), {h, c}, history, true);
  return {results[0], {results[1], results[2], results[3]}};
}

}  // namespace torchqrnn
