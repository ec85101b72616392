#pragma once

#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/quasi.h>
#include <torchqrnn/parallel/nested.h>

#include <functional>

namespace torchqrnn::parallel {
namespace detail {

void check_pipeline(const std::vector<at::Device>& devices, std::int64_t chunks);
void spread_layers(QRNNImpl& qrnn, const std::vector<at::Device>& devices);
void spread_parameters(torch::nn::Module& rnn, std::int64_t layers,
                       const std::vector<at::Device>& devices);
void run_in_chunks(std::int64_t chunks, const std::function<void()>& call);

template <typename Derived, typename Options>
void spread_layers(torchqrnn::detail::RNNBase<Derived, Options>& rnn,
                   const std::vector<at::Device>& devices) {
  spread_parameters(rnn, rnn.options.num_layers(), devices);
}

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
    detail::check_pipeline(devices_, chunks_);
    detail::spread_layers(*this->module, devices_);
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

}  // namespace torchqrnn::parallel
