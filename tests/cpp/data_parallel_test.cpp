#include <ATen/autocast_mode.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>

#include <atomic>

#include "support.h"

// It includes CUDA's headers.
#ifdef TORCHQRNN_WITH_CUDA
#include <torch/nn/parallel/data_parallel.h>
#endif

namespace torchqrnn::testing {
namespace {

using parallel::data_parallel;

class DataParallel : public OnDevices {
 protected:
  static parallel::DataParallelOptions options() {
    return parallel::DataParallelOptions().devices(GetParam());
  }
};

TEST_P(DataParallel, SplitsStatesLengthsAndPackedSequences) {
  for (const bool batch_first : {false, true}) {
    for (const std::int64_t batch : {1, 4, 5}) {
      const at::Tensor x = batch_first ? leaf({batch, 6, 4}) : leaf({6, batch, 4});
      const at::Tensor cell = leaf({4, batch, 4});
      const at::Tensor lengths = torch::tensor({4, 6, 5, 1, 1}).slice(0, 0, batch);
      const auto packed =
          torch::nn::utils::rnn::pack_padded_sequence(x, lengths, batch_first, false);
      const auto check = [&](const auto& module, const auto& expected, const auto&... arguments) {
        expect_same_with_gradients(data_parallel(module, options(), arguments...), expected,
                                   all_tensors(std::tuple(x, cell, module->parameters())));
      };
      QRNN both = placed(QRNN(
          QRNNOptions(4, 4).num_layers(2).window(2).bidirectional(true).batch_first(batch_first)));
      check(both, both(x, cell, lengths), x, cell, lengths);
      check(both, both->forward_with_packed_input(packed, cell), packed, cell);
      QRNN causal = placed(QRNN(
          QRNNOptions(4, 4).num_layers(4).window(2).save_prev_x(true).batch_first(batch_first)));
      check(causal, causal->stream(x, {cell, cell}), x, QRNNState{cell, cell});
      QRNNLayer layer = placed(QRNNLayer(QRNNLayerOptions(4).batch_first(batch_first)));
      check(layer, layer(x, cell[0]), x, cell[0]);
      const at::Tensor square = leaf({batch, batch, 4});
      const at::Tensor resets = square.select(2, 0) > 0;
      const at::Tensor none;
      check(layer, layer(square, cell[0], none, resets), square, cell[0], none, resets);
      for (const int stages : {1, 2}) {
        DropInLSTM lstm = placed(DropInLSTM(
            DropInLSTMOptions(4, 4).num_layers(4).batch_first(batch_first).stages(stages)));
        check(lstm, lstm(x, std::tuple(cell, cell)), x, std::tuple(cell, cell));
      }
      QuasiLSTM quasi =
          placed(QuasiLSTM(QuasiLSTMOptions(4, 4).num_layers(4).batch_first(batch_first)));
      check(quasi, quasi(x, std::tuple(cell, cell)), x, std::tuple(cell, cell));
      QuasiGRU gru = placed(QuasiGRU(QuasiGRUOptions(4, 4).num_layers(4).batch_first(batch_first)));
      check(gru, gru(x, cell), x, cell);
      QRNNDecoder decoder =
          placed(QRNNDecoder(QRNNDecoderOptions(4, 4, 4).num_layers(4).batch_first(batch_first)));
      const at::Tensor memory = leaf({batch, batch, 4});
      check(decoder, decoder(x, memory, cell), x, memory, cell);
    }
  }
}

struct Tagger : torch::nn::Cloneable<Tagger> {
  Tagger() { Tagger::reset(); }

  void reset() override {
    embedding = register_module("embedding", torch::nn::Embedding(9, 4));
    qrnn = register_module("qrnn", QRNN(QRNNOptions(4, 4).batch_first(true)));
  }

  at::Tensor forward(const at::Tensor& tokens) { return std::get<0>(qrnn(embedding(tokens))); }

  torch::nn::Embedding embedding = nullptr;
  QRNN qrnn = nullptr;
};

TEST_P(DataParallel, ReplicatesAnyCloneableWithoutRandomDraws) {
  const auto model = placed(std::make_shared<Tagger>());
  const at::Tensor tokens = torch::randint(9, {5, 6}, torch::kLong).to(device());
  torch::manual_seed(1);
  expect_same_with_gradients(
      data_parallel(model, options().batch_first(true).output_dims(0), tokens),
      model->forward(tokens), model->parameters());
  const at::Tensor draw = torch::rand({4});
  torch::manual_seed(1);
  EXPECT_TRUE(draw.equal(torch::rand({4})));
}

/// Its forward is the function that it is given.
template <typename Recurrent>
struct Around : torch::nn::Cloneable<Around<Recurrent>> {
  using Options = decltype(Recurrent::Impl::options);

  explicit Around(const Options& options) : options(options) { Around::reset(); }
  void reset() override { rnn = this->register_module("rnn", Recurrent(options)); }

  template <typename Function, typename... Rest>
  auto forward(const at::Tensor& x, const Function& function, const Rest&... rest) {
    return function(rnn, x, rest...);
  }

  Options options;
  Recurrent rnn = nullptr;
};

/// Sizes coincide with the batch's and a shard's as often as not.
TEST_P(DataParallel, AModelEqualsOneDeviceWhenToldAndIsRefusedWhenNot) {
  using Tensor = const at::Tensor&;
  using InputDims = std::vector<std::optional<std::int64_t>>;
  const std::int64_t devices = std::ssize(GetParam());
  const auto draw = [](std::vector<std::int64_t> from) {
    return from[torch::randint(std::ssize(from), {}).item<std::int64_t>()];
  };
  for (int round = 0; round < 20; ++round) {
    const std::int64_t shard = draw({1, 2, 3});
    const std::int64_t batch = devices * shard + draw({0, 0, 1});
    const auto size = [&] { return draw({shard, shard, shard + 1, batch}); };
    const std::int64_t width = size();
    const std::int64_t layers = size();
    const auto model = placed(
        std::make_shared<Around<QuasiLSTM>>(QuasiLSTMOptions(width, width).num_layers(layers)));
    const at::Tensor x = leaf({size(), batch, width});
    const auto check = [&](const InputDims& inputs, const parallel::OutputDims& outputs,
                           const auto&... arguments) {
      const auto told = options().batch_first(false).input_dims(inputs).output_dims(outputs);
      expect_same_with_gradients(data_parallel(model, told, x, arguments...),
                                 model->forward(x, arguments...), {x});
      const auto check_refusal = [&](const auto& less, const char* option) {
        expect_refused([&] { data_parallel(model, less, x, arguments...); },
                       c10::str("Add ", option));
      };
      if (devices > 1) {
        check_refusal(parallel::DataParallelOptions(told).batch_first(std::nullopt), "batch_first");
        check_refusal(parallel::DataParallelOptions(told).output_dims({}), "output_dims");
      }
      if (devices > 1 && !inputs.empty()) {
        check_refusal(parallel::DataParallelOptions(told).input_dims({}), "input_dims");
      }
    };
    const auto last = [](QuasiLSTM& rnn, Tensor y) { return std::get<0>(rnn(y))[-1]; };
    const auto whole = std::nullopt;
    const at::Tensor cell = leaf({layers, batch, width});
    check({}, 0, last);
    check({}, {1, -2, 1}, [](QuasiLSTM& rnn, Tensor y) { return rnn(y); });
    check({}, 2, [](QuasiLSTM& rnn, Tensor y) { return std::get<0>(rnn(y)).permute({2, 0, 1}); });
    check(
        {whole, 0}, 1, [](QuasiLSTM& rnn, Tensor y, Tensor context) { return rnn(y + context); },
        leaf({batch, width}));
    check(
        {whole, whole}, 0,
        [&](QuasiLSTM& rnn, Tensor y, Tensor table) { return last(rnn, y).mm(table.t()); },
        leaf({batch, width}));
    check(
        {whole, 1}, 1, [](QuasiLSTM& rnn, Tensor y, const auto& state) { return rnn(y, state); },
        std::tuple(cell, cell.sin()));
    check(
        {whole, -2}, 1,
        [](QuasiLSTM& rnn, Tensor y, const auto& terms) { return rnn(y + terms[0] + terms[1]); },
        leaf({2, batch, width}).unbind());
    check(
        {whole, 0}, 1,
        [](QuasiLSTM& rnn, Tensor y, const auto& rows) { return rnn(y + torch::stack(rows)); },
        leaf({batch, width}).unbind());
    check(
        {whole, 0}, 1,
        [](QuasiLSTM& rnn, Tensor y, const auto& lengths) {
          return rnn(y, std::nullopt, torch::tensor(lengths));
        },
        c10::fmap(x.unbind(1), [&](Tensor) { return draw({1, x.size(0)}); }));
  }
}

TEST_P(DataParallel, TakesLibTorchsLayersAndAnUnbatchedInput) {
  auto lstm = placed(torch::nn::LSTM(torch::nn::LSTMOptions(4, 4).batch_first(true)));
  const at::Tensor x = leaf({6, 6, 4});
  const auto state = std::tuple(leaf({1, 6, 4}), leaf({1, 6, 4}));
  expect_same_with_gradients(data_parallel(lstm, options(), x, state), lstm(x, state), {x});
  expect_refused([&] { data_parallel(lstm, options().batch_first(false), x); }, "contradicts");
  DropInLSTM ours = placed(DropInLSTM(4, 4));
  expect_same_with_gradients(data_parallel(ours, options(), x[0]), ours(x[0]), {x});
}

TEST_P(DataParallel, RunsOnceInEvenShardsAndStacksScalars) {
  const auto model = placed(std::make_shared<Around<QuasiGRU>>(QuasiGRUOptions(4, 6)));
  const std::int64_t devices = std::ssize(GetParam());
  std::atomic<int> runs = 0;
  const auto loss = [&](QuasiGRU& rnn, const at::Tensor& y) {
    ++runs;
    return std::get<0>(rnn(y.view({-1, 7, 4}).transpose(0, 1))).square().mean();
  };
  const at::Tensor x = leaf({5 * devices, 7, 4});
  const at::Tensor losses = data_parallel(model, options().batch_first(true), x, loss);
  EXPECT_EQ(runs, devices);
  EXPECT_EQ(losses.sizes(), at::IntArrayRef(devices));
  expect_same_with_gradients(losses.mean(), model->forward(x, loss), model->parameters());
}

TEST_P(DataParallel, RefusesWhatContradictsAStatementOrCannotBeJoined) {
  using Tensor = const at::Tensor&;
  const auto model = placed(std::make_shared<Around<QRNN>>(QRNNOptions(4, 4)));
  const at::Tensor x = leaf({5, 7, 4});
  const auto told = options().batch_first(false).input_dims({std::nullopt, 0}).output_dims(0);
  const auto check = [&](const char* message, const auto&... arguments) {
    expect_refused([&] { data_parallel(model, told, x, arguments...); }, message);
  };
  check("its own error", [](QRNN& /*rnn*/, Tensor y) {
    TORCH_CHECK(!y.defined(), "its own error");
    return y;
  });
  const auto plain = [](QRNN& rnn, Tensor y, const auto&... /*rest*/) { return rnn(y); };
  expect_refused(
      [&] {
        data_parallel(model, parallel::DataParallelOptions(told).output_dims({1, 1, 1}), x, plain);
      },
      "output_dims must have 1 entry or 2");
  if (GetParam().size() > 1) {
    check("argument 2 must have a batch of 7", plain, leaf({4, 7}));
    check("got a vector of 3", plain, std::vector<int>(3));
    check("output_dims puts the batch of result 0 in dimension 0", plain);
    check("cannot join a result of type", [](QRNN& /*rnn*/, Tensor y) { return y.size(0); });
    check("differ in structure", [](QRNN& /*rnn*/, Tensor y) { return y.unbind(1); });
  }
}

#ifdef TORCHQRNN_WITH_CUDA
TEST_P(DataParallel, LibTorchsOwnLinksAndRuns) {
  const auto model = placed(std::make_shared<Tagger>());
  const at::Tensor tokens = torch::randint(9, {4, 6}, torch::kLong).to(device());
  const Devices devices = device().is_cuda() ? GetParam() : Devices{at::kCPU};
  expect_close(torch::nn::parallel::data_parallel(model, tokens, devices), model->forward(tokens));
}

struct Remembering : torch::nn::Cloneable<Remembering> {
  Remembering() { Remembering::reset(); }
  void reset() override {
    qrnn = register_module("qrnn", QRNN(QRNNOptions(4, 4).window(2).save_prev_x(true)));
  }
  at::Tensor forward(const at::Tensor& x) { return std::get<0>(qrnn(x)); }

  QRNN qrnn = nullptr;
};

TEST_P(DataParallel, LibTorchsOwnReplicasRefuseSavePrevX) {
  const auto model = placed(std::make_shared<Remembering>());
  const auto replicas = torch::nn::parallel::replicate(model, GetParam());
  expect_refused([&] { replicas[0]->forward(leaf({3, 2, 4})); }, "replica cannot keep prev_x");
}
#endif

TEST_P(DataParallel, KeepsGradModeAndAutocast) {
  QRNN qrnn(8, 8);
  qrnn->to(device());
  const at::Tensor x = torch::randn({6, 5, 8}, device());
  const torch::NoGradGuard no_grad;
  at::autocast::set_autocast_dtype(device().type(), torch::kBFloat16);
  at::autocast::set_autocast_enabled(device().type(), true);
  const at::Tensor actual = std::get<0>(data_parallel(qrnn, options(), x));
  const at::Tensor expected = std::get<0>(qrnn(x));
  at::autocast::set_autocast_enabled(device().type(), false);
  at::autocast::clear_cache();
  EXPECT_EQ(actual.scalar_type(), torch::kBFloat16);
  EXPECT_FALSE(actual.requires_grad());
  expect_close(actual, expected, 0x1p-7);
}

TEST_P(DataParallel, Refusals) {
  const QRNN qrnn = placed(QRNN(QRNNOptions(3, 4).window(2).save_prev_x(GetParam().size() > 1)));
  const at::Tensor x = leaf({6, 5, 3});
  expect_refused([&] { data_parallel(qrnn, options(), x, leaf({1, 3, 4})); },
                 GetParam().size() > 1 ? "batch of 5" : "[1, 5, 4]");
  expect_refused([&] { data_parallel(qrnn, options(), leaf({6, 5, 2}), QRNNState()); },
                 "3 features");
  if (GetParam().size() > 1) {
    expect_refused([&] { data_parallel(qrnn, options(), x); }, "stream");
  }
}

TEST_P(DataParallel, AnEncoderAndADecoderSitOnDifferentDevices) {
  QRNN encoder = placed(QRNN(QRNNOptions(3, 2).bidirectional(true)));
  QRNNDecoder decoder = placed(QRNNDecoder(3, 4, 4));
  const at::Tensor x = leaf({6, 2, 3});
  const auto [memory, last] = encoder(x);
  const at::Device other = GetParam().back();
  const auto moved = std::dynamic_pointer_cast<QRNNDecoderImpl>(decoder->clone(other));
  expect_same_with_gradients(moved->forward(x.to(other), memory.to(other), last.to(other)),
                             decoder(x, memory, last), encoder->parameters());
}

INSTANTIATE_TEST_SUITE_P(cpu, DataParallel,
                         ::testing::Values(Devices{at::kCPU, at::kCPU, at::kCPU}));
INSTANTIATE_TEST_SUITE_P(two_gpus, DataParallel,
                         ::testing::Values(Devices{at::Device("cuda:0"), at::Device("cuda:1")},
                                           Devices{at::Device("cuda:1"), at::Device("cuda:0")},
                                           Devices{at::Device("cuda:1")}));

}  // namespace
}  // namespace torchqrnn::testing
