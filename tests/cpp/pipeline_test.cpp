#include "support.h"

namespace torchqrnn::testing {
namespace {

class Pipeline : public OnDevices {
 protected:
  /// Compares `call(pipeline)` with `call(module)`, for a pipeline of a second module like it.
  template <typename Build, typename Call>
  static void expect_same_through(const Build& build, const at::Tensor& x, const Call& call) {
    const auto seeded = [&] {
      torch::manual_seed(1);
      return placed(build());
    };
    auto module = seeded();
    parallel::Pipeline pipeline(seeded(), GetParam(), 3);
    EXPECT_EQ(pipeline.parameters().front().device(), GetParam().front());
    EXPECT_EQ(pipeline.parameters().back().device(), GetParam().back());
    const auto actual = call(pipeline);
    const auto expected = call(*module);
    for (const at::Tensor& result : all_tensors(actual)) {
      EXPECT_EQ(result.device(), GetParam().back());
    }
    expect_close(actual, expected);
    expect_close(gradients(actual, all_tensors(std::tuple(x, pipeline.parameters()))),
                 gradients(expected, all_tensors(std::tuple(x, module->parameters()))));
  }
};

TEST_P(Pipeline, KeepsASharedLayerOnOneDevice) {
  const at::Tensor x = leaf({7, 5, 4});
  const auto build = [] {
    const QRNNLayer shared(QRNNLayerOptions(4).window(2));
    return QRNN(QRNNOptions(4, 4).layers({shared, QRNNLayer(4, 4), shared, QRNNLayer(4, 4)}));
  };
  expect_same_through(build, x, [&](auto& model) { return model.forward(x); });
}

TEST_P(Pipeline, TakesWhatItsStackTakes) {
  const at::Tensor x = leaf({7, 5, 4});
  const at::Tensor cell = leaf({4, 5, 4});
  const at::Tensor lengths = torch::tensor({4, 7, 5, 1, 1});
  const at::Tensor resets = torch::rand({7, 5}) < 0.3;
  const auto packed = torch::nn::utils::rnn::pack_padded_sequence(x, lengths, false, false);
  const auto with = [](const auto&... arguments) {
    return [=](auto& model) { return parallel::detail::call(model, arguments...); };
  };
  for (const bool both : {false, true}) {
    const auto qrnn = [&] {
      return QRNN(QRNNOptions(4, 4).num_layers(both ? 2 : 4).window(2).bidirectional(both));
    };
    const auto lstm = [&] {
      return DropInLSTM(
          DropInLSTMOptions(4, 4).num_layers(both ? 2 : 4).bidirectional(both).stages(2));
    };
    expect_same_through(qrnn, x, with(x, cell, lengths, resets));
    expect_same_through(qrnn, x, with(packed, cell));
    expect_same_through(lstm, x, with(x, std::tuple(cell, cell), lengths, resets));
    expect_same_through(lstm, x, with(packed));
    if (!both) {
      expect_same_through(qrnn, x, with(x, QRNNState{cell, cell}, lengths));
    }
  }
}

struct Doubling : QRNNImpl {
  Doubling() : QRNNImpl(QRNNOptions(4, 4).num_layers(2)) {}

  at::Tensor forward(const at::Tensor& x, double factor) {
    return factor * std::get<0>(QRNNImpl::forward(x));
  }
};

TEST_P(Pipeline, RunsASubclasssForwardAndRefusesBadOptions) {
  const at::Tensor x = leaf({7, 5, 4});
  expect_same_through([] { return std::make_shared<Doubling>(); }, x,
                      [&](auto& model) { return model.forward(x, 2.0); });
  expect_refused([] { return parallel::Pipeline(QRNN(4, 4), {}); }, "at least one device");
  expect_refused([] { return parallel::Pipeline(QRNN(4, 4), GetParam(), 0); }, "chunks");
}

INSTANTIATE_TEST_SUITE_P(cpu, Pipeline, ::testing::Values(Devices{at::kCPU, at::kCPU}));
INSTANTIATE_TEST_SUITE_P(two_gpus, Pipeline,
                         ::testing::Values(Devices{at::Device("cuda:0"), at::Device("cuda:1")},
                                           Devices{at::Device("cuda:1"), at::Device("cuda:0")}));

}  // namespace
}  // namespace torchqrnn::testing
