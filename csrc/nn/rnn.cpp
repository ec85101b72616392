#include <torchqrnn/nn/rnn.h>

#include "nn/common.h"

namespace torchqrnn::detail {
namespace {

/// What sets one of the three modules apart.
struct Variety {
  const char* name;
  const ops::Kind& kind;
};

Variety variety_of(const DropInLSTMOptions& options) {
  TORCH_CHECK_VALUE(options.stages() == 1 || options.stages() == 2, "stages must be 1 or 2, got ",
                    options.stages());
  TORCH_CHECK_VALUE(options.bias() || options.forget_bias() == 0,
                    "forget_bias needs bias to be true, got false");
  return {"DropInLSTM", ops::kind_named(options.stages() == 2 ? "two_stages" : "lstm")};
}

Variety variety_of(const QuasiLSTMOptions& /*options*/) {
  return {"QuasiLSTM", ops::kind_named("quasi_lstm")};
}

Variety variety_of(const QuasiGRUOptions& /*options*/) {
  return {"QuasiGRU", ops::kind_named("quasi_gru")};
}

template <typename Options>
constexpr bool kIsDropIn = std::is_same_v<Options, DropInLSTMOptions>;

}  // namespace

template <typename Derived, typename Options>
RNNBase<Derived, Options>::RNNBase(const Options& options)
    : options(options), options_base(torch::kLSTM, 0, 0) {
  if (variety_of(options).kind.is_gru) {
    options_base.mode(torch::kGRU);
  }
  if (options.dropout() > 0 && options.num_layers() == 1) {
    TORCH_WARN("dropout acts between layers, so it does nothing with num_layers=1");
  }
  RNNBase::reset();
}

template <typename Derived, typename Options>
void RNNBase<Derived, Options>::reset() {
  const Variety variety = variety_of(options);
  const std::int64_t units = options.hidden_size();
  const std::int64_t proj_size = copy_options(options, options_base).proj_size();
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", units);
  ops::check_positive("num_layers", options.num_layers());
  ops::check_positive("window", options.window());
  ops::check_probability("dropout", options.dropout());
  ops::check_probability("zoneout", options.zoneout());
  TORCH_CHECK_VALUE(proj_size >= 0 && proj_size < units, "proj_size must be in [0, ", units,
                    "), got ", proj_size);

  const int directions = options.bidirectional() ? 2 : 1;
  const std::int64_t outputs = proj_size > 0 ? proj_size : units;
  for (std::int64_t row = 0; row < options.num_layers() * directions; ++row) {
    const std::int64_t features = row < directions ? options.input_size() : outputs * directions;
    for (const auto& [name, shape] : variety.kind.parameter_shapes(
             options.window() * features, units, proj_size, options.bias())) {
      this->register_parameter(
          c10::str(name, "_l", row / directions, row % directions == 0 ? "" : "_reverse"),
          torch::empty(shape));
    }
  }
  if (!SkipInitialization::is_active()) {
    reset_parameters();
  }
}

template <typename Derived, typename Options>
void RNNBase<Derived, Options>::reset_parameters() {
  const torch::NoGradGuard no_grad;
  const std::int64_t units = options.hidden_size();
  const double bound = 1 / std::sqrt(static_cast<double>(units));
  for (auto& parameter : this->parameters_) {
    parameter->uniform_(-bound, bound);
    if constexpr (kIsDropIn<Options>) {
      if (parameter.key().starts_with("bias_ih")) {
        const at::Tensor forget = parameter->narrow(0, units, units);
        if (options.stages() == 2) {
          // This spread lets some cells copy the input and others remember.
          forget.add_(torch::linspace(-3, 3, units, forget.device()));
        }
        forget.add_(options.forget_bias());
      }
    }
  }
}

template <typename Derived, typename Options>
void RNNBase<Derived, Options>::save(torch::serialize::OutputArchive& archive) const {
  torch::nn::Module::save(archive);
  if constexpr (!kIsDropIn<Options>) {
    archive.write(kQuasiMarker, torch::zeros({1}), /*is_buffer=*/true);
  }
}

template <typename Derived, typename Options>
void RNNBase<Derived, Options>::pretty_print(std::ostream& stream) const {
  DropInLSTMOptions all(0, 0);
  if constexpr (kIsDropIn<Options>) {
    all = options;
  }
  OptionPrinter(stream, variety_of(options).name)
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("num_layers", options.num_layers(), 1)
      .add("bias", options.bias(), true)
      .add("batch_first", options.batch_first(), false)
      .add("dropout", options.dropout(), 0)
      .add("bidirectional", options.bidirectional(), false)
      .add("proj_size", options_base.proj_size(), 0)
      .add("stages", all.stages(), 1)
      .add("window", options.window(), 1)
      .add("zoneout", options.zoneout(), 0)
      .add("forget_bias", all.forget_bias(), 0);
}

template <typename Derived, typename Options>
std::vector<at::Tensor> RNNBase<Derived, Options>::run(const Sequences& sequences,
                                                       const Parts& state,
                                                       bool carry_history) const {
  const auto& [h, c, history] = state;
  const ops::Batch batch =
      sequences.packed != nullptr
          ? as_batch(*sequences.packed)
          : as_batch(sequences.input, sequences.lengths, sequences.resets, options.batch_first());
  const Variety variety = variety_of(options);
  if (variety.kind.stages == 1 && h.requires_grad() && !c.requires_grad()) {
    std::call_once(*warned_of_ignored_h_, [] {
      TORCH_WARN("DropInLSTM ignores h_0, which requires a gradient while c_0 does not. ",
                 "To condition it on something, pass that as c_0, or use QuasiLSTM.");
    });
  }
  const bool loses_history =
      c.defined() && !carry_history && options.window() > 1 && !options.bidirectional();
  TORCH_CHECK_VALUE(!loses_history || options.carry_history() == false, "With window > 1, ",
                    variety.kind.is_gru ? "h" : "(h, c)", " is not ", variety.name,
                    "'s whole state. Call forward_with_history to carry the window's history, or "
                    "set carry_history(false) to start each call from a history of zeros.");
  c10::SmallVector<ops::Layer, 4> layers;
  for (const auto& parameter : this->parameters_) {
    if (parameter.key().starts_with("weight_ih")) {
      layers.push_back({&variety.kind, options.window(), parameter.key().ends_with("_reverse"),
                        options.zoneout(), this->is_training()});
    }
    // It ignores any other parameters that a subclass has.
    if (!layers.empty()) {
      layers.back().take(parameter.key(), parameter.value());
    }
  }
  return ops::as_list(ops::stack(
      batch, layers, {{ops::if_defined(c), ops::if_defined(h)}, ops::if_defined(history)},
      carry_history ? ops::StateForm::WithHistory : ops::StateForm::Cells,
      {.bidirectional = options.bidirectional(),
       .dropout = options.dropout(),
       .training = this->is_training()}));
}

template class RNNBase<DropInLSTMImpl, DropInLSTMOptions>;
template class RNNBase<QuasiLSTMImpl, QuasiLSTMOptions>;
template class RNNBase<QuasiGRUImpl, QuasiGRUOptions>;

}  // namespace torchqrnn::detail
