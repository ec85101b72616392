#include <torchqrnn/forget_mult.h>
#include <torchqrnn/nn/qrnn.h>

#include "nn/common.h"

namespace torchqrnn {
namespace {

const ops::Kind& kind_of(const QRNNLayerOptions& options) {
  return ops::kind_named(options.input_gate() ? "ifo" : (options.output_gate() ? "fo" : "f"));
}

/// A `Linear` fills its parameters whenever it is built or cloned, which is free without outputs.
torch::nn::LinearOptions without_outputs(torch::nn::LinearOptions options) {
  return options.out_features(0);
}

torch::nn::Linear unfilled_linear(const torch::nn::LinearOptions& options) {
  torch::nn::Linear linear(without_outputs(options));
  linear->options = options;
  linear->weight.set_data(torch::empty({options.out_features(), options.in_features()}));
  if (options.bias()) {
    linear->bias.set_data(torch::empty({options.out_features()}));
  }
  return linear;
}

std::vector<QRNNLayerOptions> options_per_layer(const QRNNOptions& options) {
  std::vector<QRNNLayerOptions> result;
  std::int64_t features = options.input_size();
  for (const std::int64_t window : options.window().per_layer(options.num_layers())) {
    result.push_back(QRNNLayerOptions(features, options.hidden_size())
                         .window(window)
                         .save_prev_x(options.save_prev_x())
                         .zoneout(options.zoneout())
                         .output_gate(options.output_gate())
                         .input_gate(options.input_gate())
                         .bias(options.bias())
                         .batch_first(options.batch_first())
                         .reverse(options.reverse()));
    features = options.hidden_size() * (options.bidirectional() ? 2 : 1) +
               (options.dense() ? features : 0);
  }
  return result;
}

void warn_of_idle_options(const QRNNOptions& options, std::int64_t given_layers) {
  std::string idle;
  for (const auto& [name, chosen] :
       {std::pair("window", options.window() != Windows(1)),
        {"save_prev_x", options.save_prev_x()},
        {"zoneout", options.zoneout() != 0},
        {"output_gate", !options.output_gate()},
        {"input_gate", options.input_gate()},
        {"reverse", options.reverse()},
        {"bias", !options.bias()},
        {"num_layers", options.num_layers() != 1 && options.num_layers() != given_layers}}) {
    idle += chosen ? c10::str(idle.empty() ? "" : ", ", name) : "";
  }
  if (!idle.empty()) {
    TORCH_WARN("QRNN ignores ", idle, " when it is given layers, which keep their own options");
  }
}

ops::LoopOptions loop_options(const QRNNImpl& qrnn) {
  return {.bidirectional = qrnn.options.bidirectional(),
          .dense = qrnn.options.dense(),
          .dropout = qrnn.options.dropout(),
          .training = qrnn.is_training()};
}

/// LibTorch's own `data_parallel` marks a replica only by the node that it gives each parameter.
bool is_in_a_replica(const QRNNLayerImpl& layer) {
  const auto& node = layer.linear->weight.grad_fn();
  return detail::thread_runs_a_replica || (node != nullptr && node->name().ends_with("ReduceAdd"));
}

void check_saved_history(const QRNNLayerImpl& layer, const ops::Batch& batch) {
  if (layer.saves_history()) {
    TORCH_CHECK(!is_in_a_replica(layer),
                "A data_parallel replica cannot keep prev_x for save_prev_x. Pass a QRNNState, as "
                "stream() does, or use DistributedDataParallel.");
    ops::check_can_keep_history(batch.data);
  }
  if (layer.options.window() == 1 || !layer.prev_x.defined()) {
    return;
  }
  if (!batch.packing) {
    ops::check_sequence("input", batch.data);
  }
  const std::int64_t sequences = batch.sequences().expect_int();
  const std::array<std::int64_t, 3> expected{layer.options.window() - 1, sequences,
                                             layer.options.input_size()};
  TORCH_CHECK(layer.prev_x.sizes() == expected, "The saved history prev_x must have shape ",
              at::IntArrayRef(expected), " for this input, got ", layer.prev_x.sizes(),
              ". Call reset_state() before changing the batch size.");
}

ops::Layer describe(const QRNNLayerImpl* layer) {
  const QRNNLayerOptions& options = layer->options;
  ops::Layer described{&kind_of(options), options.window(),     options.reverse(),
                       options.zoneout(), layer->is_training(), {layer->linear->weight}};
  described.take("bias_ih", layer->linear->bias);
  return described;
}

/// Runs the layers with a state of cells, and uses and renews their `prev_x`.
std::tuple<at::Tensor, at::Tensor> run_with_cells(const ops::Batch& batch,
                                                  c10::ArrayRef<QRNNLayerImpl*> layers,
                                                  const at::Tensor& hidden, ops::StateForm form,
                                                  const ops::LoopOptions& options) {
  ops::StackState state{{ops::if_defined(hidden)}};
  const bool has_history = std::ranges::any_of(layers, [](const QRNNLayerImpl* layer) {
    return layer->saves_history() || layer->prev_x.defined();
  });
  for (const QRNNLayerImpl* layer : has_history ? layers : layers.slice(0, 0)) {
    check_saved_history(*layer, batch);
    state.histories.push_back(ops::if_defined(layer->prev_x));
  }
  const auto [output, last] = ops::stack(batch, c10::fmap(layers, describe), state, form, options);
  for (std::size_t row = 0; row < layers.size(); ++row) {
    if (layers[row]->saves_history()) {
      layers[row]->prev_x = last.histories[row]->detach();
    }
  }
  return {output, *last.cell};
}

std::tuple<at::Tensor, QRNNState> run_with_state(const ops::Batch& batch, ops::Layers layers,
                                                 const QRNNState& state,
                                                 const ops::LoopOptions& options) {
  const auto [output, last] =
      ops::stack(batch, layers, {{ops::if_defined(state.cell)}, ops::if_defined(state.history)},
                 ops::StateForm::WithHistory, options);
  return {output, QRNNState{*last.cell, *last.history}};
}

}  // namespace

void ForgetMultImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "ForgetMult")
      .add("reverse", options.reverse(), false)
      .add("batch_first", options.batch_first(), false);
}

at::Tensor ForgetMultImpl::forward(const at::Tensor& f, const at::Tensor& x,
                                   const at::Tensor& hidden_init) {
  return forget_mult(f, x, hidden_init, options.reverse(), options.batch_first());
}

QRNNLayerImpl::QRNNLayerImpl(const QRNNLayerOptions& options) : options(options) {
  QRNNLayerImpl::reset();
}

void QRNNLayerImpl::reset() {
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", options.hidden_size());
  ops::check_positive("window", options.window());
  ops::check_probability("zoneout", options.zoneout());
  TORCH_CHECK_VALUE(options.output_gate() || !options.input_gate(),
                    "input_gate (ifo-pooling) needs output_gate to be true, got false");
  const auto sizes = torch::nn::LinearOptions(options.window() * options.input_size(),
                                              kind_of(options).rows(0, options.hidden_size()))
                         .bias(options.bias());
  linear =
      register_module("linear", detail::SkipInitialization::is_active() ? unfilled_linear(sizes)
                                                                        : torch::nn::Linear(sizes));
}

void QRNNLayerImpl::reset_parameters() {
  linear->reset_parameters();
}

void QRNNLayerImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "QRNNLayer")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("save_prev_x", options.save_prev_x(), false)
      .add("zoneout", options.zoneout(), 0)
      .add("window", options.window(), 1)
      .add("output_gate", options.output_gate(), true)
      .add("input_gate", options.input_gate(), false)
      .add("bias", options.bias(), true)
      .add("batch_first", options.batch_first(), false)
      .add("reverse", options.reverse(), false);
}

std::tuple<at::Tensor, at::Tensor> QRNNLayerImpl::forward(const at::Tensor& input,
                                                          const at::Tensor& hidden,
                                                          const at::Tensor& lengths,
                                                          const at::Tensor& resets) {
  return run_with_cells(detail::as_batch(input, lengths, resets, options.batch_first()), {this},
                        hidden, ops::StateForm::Layer, {});
}

std::tuple<at::Tensor, QRNNState> QRNNLayerImpl::stream(const at::Tensor& input,
                                                        const QRNNState& state,
                                                        const at::Tensor& lengths,
                                                        const at::Tensor& resets) const {
  return run_with_state(detail::as_batch(input, lengths, resets, options.batch_first()),
                        describe(this), state, {});
}

/// Cloning a plain `linear` would fill it first. So this clones a stand-in, whose options say that
/// it has no outputs.
std::shared_ptr<torch::nn::Module> QRNNLayerImpl::clone(
    const std::optional<at::Device>& device) const {
  QRNNLayerImpl source(*this);
  const torch::nn::Module& child = *named_children()["linear"];
  const bool is_plain = &child == linear.get() && typeid(child) == typeid(torch::nn::LinearImpl);
  if (is_plain) {
    source.replace_module("linear", std::make_shared<torch::nn::LinearImpl>(*linear))->options =
        without_outputs(linear->options);
  }
  auto copy = std::static_pointer_cast<QRNNLayerImpl>(source.Module::clone(device));
  if (is_plain) {
    copy->linear->options = linear->options;
  }
  if (prev_x.defined()) {
    copy->prev_x = prev_x.clone();
    copy->match_history_to_weight();
  }
  return copy;
}

void QRNNLayerImpl::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  Module::to(device, dtype, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::to(at::ScalarType dtype, bool non_blocking) {
  Module::to(dtype, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::to(at::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  match_history_to_weight();
}

void QRNNLayerImpl::match_history_to_weight() {
  if (prev_x.defined()) {
    prev_x = prev_x.to(linear->weight.device(), linear->weight.scalar_type());
  }
}

QRNNImpl::QRNNImpl(QRNNOptions options_) : options(std::move(options_)) {
  ops::check_positive("input_size", options.input_size());
  ops::check_positive("hidden_size", options.hidden_size());
  ops::check_positive("num_layers", options.num_layers());
  ops::check_probability("dropout", options.dropout());
  // A clone copies the options, and must not share these.
  const std::vector<QRNNLayer> custom = std::exchange(options.layers(), {});
  TORCH_CHECK_VALUE(!options.bidirectional() || (custom.empty() && !options.reverse()),
                    "bidirectional makes its child layers: leave out layers and reverse");
  if (custom.empty()) {
    layer_options_ = options_per_layer(options);
    QRNNImpl::reset();
    return;
  }
  warn_of_idle_options(options, std::ssize(custom));
  options.num_layers(std::ssize(custom));
  layers = register_module("layers", torch::nn::ModuleList());
  for (const QRNNLayer& layer : custom) {
    TORCH_CHECK_VALUE(layer->options.hidden_size() == custom[0]->options.hidden_size(),
                      "layers must share one hidden_size, as c_n stacks them, got ",
                      custom[0]->options.hidden_size(), " and ", layer->options.hidden_size());
    layer_options_.push_back(layer->options);
    layers->push_back(layer);
  }
}

void QRNNImpl::reset() {
  layers = register_module("layers", torch::nn::ModuleList());
  for (const QRNNLayerOptions& layer : layer_options_) {
    layers->push_back(QRNNLayer(layer));
  }
  if (options.bidirectional()) {
    reverse_layers = register_module("reverse_layers", torch::nn::ModuleList());
    for (QRNNLayerOptions layer : layer_options_) {
      // The previous call's inputs do not come before a reversed layer's first step.
      reverse_layers->push_back(QRNNLayer(layer.reverse(true).save_prev_x(false)));
    }
  }
}

void QRNNImpl::reset_parameters() {
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* layer = module->as<QRNNLayer>()) {
      layer->reset_parameters();
    }
  }
}

void QRNNImpl::reset_state() {
  for (QRNNLayerImpl* layer : all_layers()) {
    layer->reset_state();
  }
}

void QRNNImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "QRNN")
      .add("input_size", options.input_size())
      .add("hidden_size", options.hidden_size())
      .add("num_layers", options.num_layers(), 1)
      .add("batch_first", options.batch_first(), false)
      .add("dropout", options.dropout(), 0)
      .add("bidirectional", options.bidirectional(), false)
      .add("dense", options.dense(), false);
}

std::vector<QRNNLayerImpl*> QRNNImpl::all_layers() {
  std::vector<QRNNLayerImpl*> result;
  for (std::size_t depth = 0; depth < layers->size(); ++depth) {
    result.push_back(&layers->at<QRNNLayerImpl>(depth));
    if (options.bidirectional()) {
      result.push_back(&reverse_layers->at<QRNNLayerImpl>(depth));
    }
  }
  return result;
}

std::tuple<at::Tensor, at::Tensor> QRNNImpl::forward(const at::Tensor& input,
                                                     const at::Tensor& hidden,
                                                     const at::Tensor& lengths,
                                                     const at::Tensor& resets) {
  return run_with_cells(detail::as_batch(input, lengths, resets, options.batch_first()),
                        all_layers(), hidden, ops::StateForm::Cells, loop_options(*this));
}

std::tuple<PackedSequence, at::Tensor> QRNNImpl::forward_with_packed_input(
    const PackedSequence& input, const at::Tensor& hidden) {
  const auto [output, cells] = run_with_cells(detail::as_batch(input), all_layers(), hidden,
                                              ops::StateForm::Cells, loop_options(*this));
  return {detail::with_data(input, output), cells};
}

std::tuple<at::Tensor, QRNNState> QRNNImpl::stream(const at::Tensor& input, const QRNNState& state,
                                                   const at::Tensor& lengths,
                                                   const at::Tensor& resets) {
  TORCH_CHECK_VALUE(!options.bidirectional(),
                    "A bidirectional stack takes no QRNNState: it needs whole sequences");
  return run_with_state(detail::as_batch(input, lengths, resets, options.batch_first()),
                        c10::fmap(all_layers(), describe), state, loop_options(*this));
}

}  // namespace torchqrnn
