#include <ATen/autocast_mode.h>
#include <torch/nn/modules/batchnorm.h>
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
  expect_same_with_gradients(data_parallel(model, options(), tokens), model->forward(tokens),
                             model->parameters());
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

TEST_P(DataParallel, SizesThatCoincideChangeNothing) {
  const std::int64_t devices = std::ssize(GetParam());
  const auto draw = [](std::vector<std::int64_t> from) {
    return from[torch::randint(std::ssize(from), {}).item<std::int64_t>()];
  };
  for (int round = 0; round < 30; ++round) {
    const std::int64_t shard = draw({1, 2, 3});
    const std::int64_t batch = devices * shard + draw({0, 0, 1});
    const auto size = [&] { return draw({shard, shard, shard + 1, batch}); };
    const std::int64_t width = size();
    const auto model =
        placed(std::make_shared<Around<QRNN>>(QRNNOptions(width, width).num_layers(size())));
    const at::Tensor x = leaf({size(), batch, width});
    const auto check = [&](const auto&... arguments) {
      expect_same_with_gradients(data_parallel(model, options(), x, arguments...),
                                 model->forward(x, arguments...), {x});
    };
    const auto check_or_refusal = [&](const char* name, const auto& function) {
      try {
        check(function);
      } catch (const c10::Error& error) {
        EXPECT_NE(error.msg().find(name), std::string::npos) << error.msg();
      }
    };
    using Tensor = const at::Tensor&;
    check([](QRNN& rnn, Tensor y) { return std::get<1>(rnn(y))[-1]; });
    check([](QRNN& rnn, Tensor y) { return std::get<0>(rnn(y)).permute({2, 0, 1}); });
    check([](QRNN& rnn, Tensor y, Tensor context) { return rnn(y + context); },
          leaf({batch, width}));
    check([](QRNN& rnn, Tensor y, const auto& cells) { return rnn(y, torch::stack(cells)); },
          leaf({model->options.num_layers(), batch, width}).unbind());
    check([](QRNN& rnn, Tensor y,
             const auto& lens) { return rnn(y, at::Tensor(), torch::tensor(lens)); },
          c10::fmap(x.unbind(1), [&](Tensor) { return draw({1, x.size(0)}); }));
    check_or_refusal("output_dims",
                     [](QRNN& rnn, Tensor y) { return std::get<0>(rnn(y)).flatten(0, 1); });
    check_or_refusal("output_dims", [](QRNN& rnn, Tensor y) { return std::get<1>(rnn(y)).sum(1); });
    check_or_refusal("batch_first",
                     [](QRNN& rnn, Tensor y) { return std::get<0>(rnn(y.transpose(0, 1))); });
  }
}

TEST_P(DataParallel, FindsTheLayoutOfAnLstmAndTakesOutputDims) {
  const auto model = placed(
      std::make_shared<Around<torch::nn::LSTM>>(torch::nn::LSTMOptions(4, 4).batch_first(true)));
  const at::Tensor x = leaf({6, 6, 4});
  const auto call = [](auto& rnn, const at::Tensor& y) { return rnn(y); };
  for (const auto& own : {options(), options().output_dims({0, 1, 1}),
                          options().batch_first(true).output_dims({0, -2, 1})}) {
    expect_same_with_gradients(data_parallel(model, own, x, call), model->forward(x, call), {x});
  }
  expect_refused([&] { data_parallel(model, options().output_dims({0, 1}), x, call); },
                 "output_dims must have 1 entry");
  if (GetParam().size() > 1) {
    expect_refused([&] { data_parallel(model, options().output_dims(0), x, call); }, "output_dims");
  }
  DropInLSTM lstm = placed(DropInLSTM(4, 4));
  expect_same_with_gradients(data_parallel(lstm, options(), x[0]), lstm(x[0]), {x});
}

TEST_P(DataParallel, SplitsEvenlyForAMeanLoss) {
  const auto model = placed(std::make_shared<Around<QRNN>>(QRNNOptions(4, 4)));
  const at::Tensor x = leaf({5, 12, 4});
  const auto with_loss = [](QRNN& rnn, const at::Tensor& y) {
    return std::tuple(std::get<0>(rnn(y)).square().mean(), std::get<0>(rnn(y))[0]);
  };
  for (int call = 0; call < 2; ++call) {
    const auto [losses, first] = data_parallel(model, options(), x, with_loss);
    expect_close(std::tuple(losses.mean(), first), model->forward(x, with_loss));
  }
  const auto plain = [](QRNN& rnn, const at::Tensor& y) { return rnn(y); };
  expect_close(data_parallel(model, options(), x, plain), model->forward(x, plain));
}

TEST_P(DataParallel, KeepsModelsThatNeedEvenShards) {
  const auto model = placed(std::make_shared<Around<QRNN>>(QRNNOptions(4, 4)));
  const at::Tensor x = leaf({5, 2 * std::ssize(GetParam()), 4});
  const auto squeezing = [](QRNN& rnn, const at::Tensor& y) {
    return std::get<1>(rnn(y)).squeeze();
  };
  expect_close(data_parallel(model, options(), x, squeezing), model->forward(x, squeezing));
  const at::Tensor odd = x.slice(1, 1);
  expect_close(data_parallel(model, options(), odd, squeezing), model->forward(odd, squeezing));
  const auto for_its_share = [](QRNN& rnn, const at::Tensor& y) { return rnn(y.view({5, 2, 4})); };
  expect_close(data_parallel(model, options(), x, for_its_share), model->rnn(x));
  const auto for_all = [&](QRNN& rnn, const at::Tensor& y) { return rnn(y.view(x.sizes())); };
  expect_close(data_parallel(model, options(), x, for_all), model->rnn(x));
}

TEST_P(DataParallel, RunsOnceInEvenShardsAndProbesOnlyAtFirst) {
  const auto model = placed(std::make_shared<Around<QuasiLSTM>>(QuasiLSTMOptions(4, 6)));
  const std::int64_t devices = std::ssize(GetParam());
  std::atomic<int> even_runs = 0;
  std::atomic<int> other_runs = 0;
  const auto editing = [&](QuasiLSTM& rnn, const at::Tensor& y) {
    ++(at::GradMode::is_enabled() && y.size(1) == 5 ? even_runs : other_runs);
    return std::get<0>(rnn(y.div_(10)));
  };
  const at::Tensor x = leaf({7, 5 * devices, 4}).detach();
  const at::Tensor expected = std::get<0>(model->rnn(x / 10));
  expect_close(data_parallel(model, options(), x.clone(), editing), expected);
  EXPECT_EQ(other_runs.exchange(0) > 0, devices > 1);
  expect_close(data_parallel(model, options(), x.clone(), editing), expected);
  model->eval();
  expect_close(
      data_parallel(model, options().batch_first(false).output_dims(1), x.clone(), editing),
      expected);
  EXPECT_EQ(even_runs, 3 * devices);
  EXPECT_EQ(other_runs, 0);
}

struct Normalized : torch::nn::Cloneable<Normalized> {
  Normalized() { Normalized::reset(); }
  void reset() override { norm = register_module("norm", torch::nn::BatchNorm1d(4)); }

  at::Tensor forward(const at::Tensor& x) {
    // The replicas would draw in any order.
    const at::Tensor noise =
        at::GradMode::is_enabled() ? torch::zeros_like(x[0]) : torch::rand_like(x[0]);
    return norm(x[-1]) + noise;
  }

  torch::nn::BatchNorm1d norm = nullptr;
};

TEST_P(DataParallel, TheProbeLeavesBuffersAndGeneratorsAlone) {
  const auto model = placed(std::make_shared<Normalized>());
  const at::Tensor x = leaf({7, 12, 4});
  const auto draw = [&] { return torch::rand({4}, device()); };
  torch::manual_seed(1);
  data_parallel(model, options(), x);
  const at::Tensor after = draw();
  torch::manual_seed(1);
  EXPECT_TRUE(after.equal(draw()));
  expect_close(model->norm->running_mean, 0.1 * x[-1].chunk(std::ssize(GetParam()))[0].mean(0));
}

TEST_P(DataParallel, TheModelsErrorsReachTheCaller) {
  const auto model = placed(std::make_shared<Around<QRNN>>(QRNNOptions(4, 4)));
  std::atomic<bool> fails = true;
  const auto failing_once = [&](QRNN& rnn, const at::Tensor& y) {
    TORCH_CHECK(!at::GradMode::is_enabled() || !fails.exchange(false), "its own error");
    return rnn(y);
  };
  expect_refused([&] { data_parallel(model, options(), leaf({7, 12, 4}), failing_once); },
                 "its own error");
}

TEST_P(DataParallel, FollowsALayoutThatChanges) {
  const auto model = placed(std::make_shared<Around<QRNN>>(QRNNOptions(4, 4)));
  const at::Tensor x = leaf({5, 5 * std::ssize(GetParam()), 4});
  const auto chosen = [](QRNN& rnn, const at::Tensor& y, int dim) {
    return std::get<0>(rnn(y)).movedim(1, rnn->is_training() ? dim : 1 - dim);
  };
  for (const int call : {0, 1, 2, 3, 0}) {
    model->train(call < 2);
    expect_close(data_parallel(model, options(), x, chosen, call % 2),
                 model->forward(x, chosen, call % 2));
  }
}

TEST_P(DataParallel, RefusesToCutTime) {
  const auto gru = placed(std::make_shared<Around<torch::nn::GRU>>(torch::nn::GRUOptions(4, 6)));
  const auto quasi = placed(std::make_shared<Around<QuasiGRU>>(QuasiGRUOptions(4, 6)));
  const at::Tensor x = leaf({5, 12, 4});
  const auto steps = [](auto& rnn, const at::Tensor& y) {
    return std::get<0>(rnn(y.transpose(0, 1)));
  };
  const auto loss = [&](auto& rnn, const at::Tensor& y) { return steps(rnn, y).sum(); };
  if (GetParam().size() > 1) {
    expect_refused([&] { data_parallel(gru, options(), x, steps); }, "batch_first=True");
    expect_refused([&] { data_parallel(quasi, options(), x, loss); }, "batch_first=True");
  }
  expect_close(data_parallel(gru, options().batch_first(true), x, steps), gru->forward(x, steps));
  expect_close(data_parallel(quasi, options().batch_first(true), x, loss).sum(),
               quasi->forward(x, loss));
}

#ifdef TORCHQRNN_WITH_CUDA
TEST_P(DataParallel, LibTorchsOwnLinksAndRuns) {
  const auto model = placed(std::make_shared<Tagger>());
  const at::Tensor tokens = torch::randint(9, {4, 6}, torch::kLong).to(device());
  const Devices devices = device().is_cuda() ? GetParam() : Devices{at::kCPU};
  expect_close(torch::nn::parallel::data_parallel(model, tokens, devices), model->forward(tokens));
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
