// The wrappers that split one stack's work: by layers among devices, or by time among ranks.
#pragma once

#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/rnn.h>
#include <torchqrnn/parallel/distributed.h>

namespace torchqrnn::parallel {

namespace detail {

/// Checks a Pipeline's arguments, and moves each layer's parameters to its device.
void spread_layers(torch::nn::Module& stack, std::int64_t layers,
                   const std::vector<at::Device>& devices, std::int64_t chunks);
void run_in_chunks(std::int64_t chunks, const std::function<void()>& call);

void share_parameters(const torch::nn::Module& module, const ProcessGroup& group);
void run_on_piece(const torch::nn::Module& module, const ProcessGroup& group,
                  const std::function<void()>& call);

}  // namespace detail

/// Spreads the layers of a `QuasiLSTM`, `QuasiGRU`, `QRNN`, `DropInLSTM` or subclass over
/// `devices`, in place, and feeds them `chunks` pieces.
///
/// Pieces are cut along time, or along the batch if that is packed or a layer is reversed. GPU work
/// is asynchronous, so one device starts the next piece while another finishes the last. Results
/// are on the last device.
template <typename Stack>
class Pipeline : public torch::nn::Module {
 public:
  Pipeline(std::shared_ptr<Stack> module, std::vector<at::Device> devices, std::int64_t chunks = 4)
      : module(register_module("module", std::move(module))),
        devices_(std::move(devices)),
        chunks_(chunks) {
    detail::spread_layers(*this->module, this->module->options.num_layers(), devices_, chunks_);
  }

  Pipeline(const torch::nn::ModuleHolder<Stack>& module, std::vector<at::Device> devices,
           std::int64_t chunks = 4)
      : Pipeline(module.ptr(), std::move(devices), chunks) {}

  /// Takes the arguments of the module's `forward`, `forward_with_packed_input`, `stream` or
  /// `forward_with_history`.
  template <typename... Arguments>
  auto forward(const Arguments&... arguments) {
    // Lengths stay where they are, so that those on the CPU can be read without a wait.
    const auto to_first = [&](const at::Tensor& tensor) {
      return tensor.is_floating_point() ? tensor.to(devices_.front()) : tensor;
    };
    std::optional<decltype(detail::call(*module, arguments...))> result;
    detail::run_in_chunks(chunks_, [&] {
      result = detail::call(*module, detail::map_tensors(arguments, to_first)...);
    });
    return detail::map_tensors(
        result.value(), [&](const at::Tensor& tensor) { return tensor.to(devices_.back()); });
  }

  template <typename... Arguments>
  auto operator()(const Arguments&... arguments) {
    return forward(arguments...);
  }

  std::shared_ptr<Stack> module;

 private:
  std::vector<at::Device> devices_;
  std::int64_t chunks_;
};

/// Splits time over the ranks of a group, which all compute at once.
///
/// Each rank passes its own consecutive piece of the input and the resets, in rank order, and gets
/// that piece of the output. All pass the same state and the same `lengths`, which count over the
/// whole sequence, and get the same last state. After each has called backward, each holds the
/// gradient of the sum of their losses.
template <typename Recurrent>
class SequenceParallel : public torch::nn::Module {
  static_assert(std::is_same_v<Recurrent, QRNNLayerImpl> || std::is_same_v<Recurrent, QRNNImpl> ||
                    std::is_same_v<Recurrent, DropInLSTMImpl> ||
                    std::is_same_v<Recurrent, QuasiLSTMImpl> ||
                    std::is_same_v<Recurrent, QuasiGRUImpl>,
                "SequenceParallel wraps a QuasiLSTM, QuasiGRU, QRNNLayer, QRNN or DropInLSTM");

 public:
  /// Gives every rank the first rank's parameters. Move the module to its device first.
  SequenceParallel(std::shared_ptr<Recurrent> module, ProcessGroup group)
      : module(register_module("module", std::move(module))), group_(std::move(group)) {
    detail::share_parameters(*this->module, group_);
  }

  SequenceParallel(const torch::nn::ModuleHolder<Recurrent>& module, ProcessGroup group)
      : SequenceParallel(module.ptr(), std::move(group)) {}

  /// Takes the arguments of the module's `forward`, `stream` or `forward_with_history`.
  template <typename... Arguments>
  auto forward(const Arguments&... arguments) {
    decltype(detail::call(*module, arguments...)) result;
    detail::run_on_piece(*module, group_, [&] { result = detail::call(*module, arguments...); });
    return result;
  }

  template <typename... Arguments>
  auto operator()(const Arguments&... arguments) {
    return forward(arguments...);
  }

  std::shared_ptr<Recurrent> module;

 private:
  ProcessGroup group_;
};

}  // namespace torchqrnn::parallel
