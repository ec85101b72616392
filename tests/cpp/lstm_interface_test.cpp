// What torch::nn::LSTM documents. Each body runs on it and on DropInLSTM.
#include <torch/nn/modules/rnn.h>

#include "reference.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

using torch::nn::LSTMOptions;

class LstmInterface : public OnDevices {
 protected:
  template <typename Body>
  static void on_each(const LSTMOptions& options, const Body& body) {
    body(placed(torch::nn::LSTM(options)));
    body(placed(DropInLSTM(options)));
    body(placed(DropInLSTM(DropInLSTMOptions(options).stages(2))));
  }
};

TEST_P(LstmInterface, ShapesAndLastStates) {
  for (const std::int64_t proj_size : {0, 2}) {
    const auto options =
        LSTMOptions(3, 4).num_layers(2).bidirectional(true).batch_first(true).proj_size(proj_size);
    on_each(options, [&](auto lstm) {
      const std::int64_t size = proj_size > 0 ? proj_size : lstm->options.hidden_size();
      lstm->flatten_parameters();
      const auto [output, state] = lstm->forward(leaf({2, 5, 3}));
      const auto& [h_n, c_n] = state;
      EXPECT_EQ(output.sizes(), at::IntArrayRef({2, 5, 2 * size}));
      EXPECT_EQ(c_n.sizes(), at::IntArrayRef({4, 2, 4}));
      expect_close(h_n[2], output.select(1, -1).narrow(1, 0, size), 0);
      expect_close(h_n[3], output.select(1, 0).narrow(1, size, size), 0);
      EXPECT_EQ(lstm->named_parameters()["weight_ih_l1_reverse"].size(1), 2 * size);
      EXPECT_EQ(lstm->all_weights().size(), lstm->parameters().size());
      EXPECT_EQ(lstm->options_base.num_layers(), 2);
    });
  }
}

TEST_P(LstmInterface, TheStateContinuesASequence) {
  on_each(LSTMOptions(3, 4).num_layers(2), [&](auto lstm) {
    const at::Tensor x = leaf({6, 2, 3});
    const auto [early, middle] = lstm(x.slice(0, 0, 2));
    const auto [late, last] = lstm(x.slice(0, 2), middle);
    expect_same_with_gradients(std::tuple(torch::cat({early, late}), last), lstm(x),
                               lstm->parameters());
    EXPECT_THROW(lstm(x.slice(1, 1), middle), c10::Error);
    EXPECT_THROW(lstm(leaf({6, 2, 5})), c10::Error);
  });
}

TEST_P(LstmInterface, PackedSequencesEqualEachAlone) {
  namespace rnn = torch::nn::utils::rnn;
  on_each(LSTMOptions(3, 4).bidirectional(true), [&](auto lstm) {
    const std::vector<at::Tensor> sequences{leaf({2, 3}), leaf({5, 3}), leaf({3, 3})};
    const at::Tensor first = leaf({2, 3, 4});
    const auto [packed, state] = lstm->forward_with_packed_input(
        rnn::pack_sequence(sequences, false), std::tuple(first, first));
    const at::Tensor output = std::get<0>(rnn::pad_packed_sequence(packed));
    for (std::int64_t b = 0; b < 3; ++b) {
      const auto own = [&](const at::Tensor& tensor) {
        return tensor.narrow(1, b, 1).contiguous();
      };
      expect_close(std::tuple(own(output).slice(0, 0, sequences[b].size(0)),
                              own(std::get<0>(state)), own(std::get<1>(state))),
                   lstm(sequences[b].unsqueeze(1), std::tuple(own(first), own(first))));
    }
  });
}

TEST_P(LstmInterface, TwoStagesEqualTheLoop) {
  DropInLSTM lstm = placed(DropInLSTM(DropInLSTMOptions(3, 5).proj_size(2).stages(2)));
  const at::Tensor x = leaf({19, 4, 3});
  const at::Tensor h = leaf({1, 4, 2});
  const at::Tensor c = leaf({1, 4, 5});
  const std::vector<at::Tensor> loop = loop_two_stages(x, lstm->parameters(), h[0], c[0]);
  expect_same_with_gradients(lstm(x, std::tuple(h, c)),
                             std::tuple(loop[0], loop[0].slice(0, -1), loop[1].unsqueeze(0)),
                             all_tensors(std::tuple(x, h, c, lstm->parameters())));
}

TEST(TwoStages, TheFirstForgetGateStartsSpreadOut) {
  const DropInLSTM lstm(DropInLSTMOptions(3, 100).stages(2).forget_bias(1));
  const at::Tensor bias = lstm->named_parameters()["bias_ih_l0"].clone();
  bias.slice(0, 100, 200).sub_(torch::linspace(-2, 4, 100));
  EXPECT_NEAR(bias.abs().max().item<double>(), 0.095, 0.0051);
  expect_refused([] { DropInLSTM(DropInLSTMOptions(3, 4).stages(3)); }, "stages must be 1 or 2");
}

ON_CPU_AND_CUDA(LstmInterface);

}  // namespace
}  // namespace torchqrnn::testing
