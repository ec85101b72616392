#pragma once

#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/quasi.h>
#include <torchqrnn/parallel/nested.h>
#include <torchqrnn/parallel/process_group.h>

#include <functional>

namespace torchqrnn::parallel {
namespace detail {

void share_parameters(const torch::nn::Module& module, const ProcessGroup& group);
void run_on_piece(const torch::nn::Module& module, const ProcessGroup& group,
                  const std::function<void()>& call);

}  // namespace detail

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
