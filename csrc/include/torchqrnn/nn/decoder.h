#pragma once

#include <torchqrnn/nn/qrnn.h>

namespace torchqrnn {

struct QRNNDecoderOptions {
  QRNNDecoderOptions(std::int64_t input_size, std::int64_t hidden_size, std::int64_t memory_size)
      : input_size_(input_size), hidden_size_(hidden_size), memory_size_(memory_size) {}

  TORCH_ARG(std::int64_t, input_size);
  TORCH_ARG(std::int64_t, hidden_size);
  /// Features of the encoder's output.
  TORCH_ARG(std::int64_t, memory_size);
  TORCH_ARG(std::int64_t, num_layers) = 1;
  TORCH_ARG(Windows, window) = 2;
  /// Applied to the output of each layer but the last.
  TORCH_ARG(double, dropout) = 0;
  TORCH_ARG(double, zoneout) = 0;
  TORCH_ARG(bool, batch_first) = false;
};

/// A QRNN whose gates see an encoder's last cells, and whose last layer attends to its output.
class QRNNDecoderImpl : public detail::Module<QRNNDecoderImpl> {
 public:
  QRNNDecoderImpl(std::int64_t input_size, std::int64_t hidden_size, std::int64_t memory_size)
      : QRNNDecoderImpl(QRNNDecoderOptions(input_size, hidden_size, memory_size)) {}
  explicit QRNNDecoderImpl(QRNNDecoderOptions options);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  /// `memory` is (S, B, memory_size). `encoder_final` is (L, B, memory_size), or a bidirectional
  /// encoder's (2L, B, memory_size / 2).
  std::tuple<at::Tensor, QRNNState> forward(const at::Tensor& input, const at::Tensor& memory,
                                            const at::Tensor& encoder_final,
                                            const QRNNState& state = {},
                                            const at::Tensor& memory_lengths = {});

  QRNNDecoderOptions options;
  torch::nn::ModuleList linears = nullptr;
  torch::nn::ModuleList conditions = nullptr;
  torch::nn::Linear query = nullptr;  ///< Only if memory_size differs from hidden_size.
  torch::nn::Linear from_context = nullptr;
  torch::nn::Linear from_cell = nullptr;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({3, torch::nn::AnyValue(QRNNState())},
                           {4, torch::nn::AnyValue(at::Tensor())})

 private:
  std::vector<std::int64_t> windows_;
};

TORCH_MODULE(QRNNDecoder);

}  // namespace torchqrnn
