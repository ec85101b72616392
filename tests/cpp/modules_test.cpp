#include <torch/nn/modules/container/any.h>

#include <future>

#include "reference.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

class Modules : public OnDevices {};

TEST_P(Modules, ALayerEqualsTheLoop) {
  QRNNLayer layer = placed(QRNNLayer(QRNNLayerOptions(3, 4).window(2)));
  const at::Tensor x = leaf({6, 2, 3});
  const at::Tensor first = leaf({2, 4});
  const at::Tensor before = torch::cat({torch::zeros_like(x.slice(0, 0, 1)), x.slice(0, 0, -1)});
  expect_same_with_gradients(std::get<0>(layer(x, first)),
                             loop_fo_pooling(layer->linear(torch::cat({x, before}, 2)), first),
                             {x, first, layer->linear->weight});
}

TEST_P(Modules, PiecesEqualTheWhole) {
  for (const std::int64_t window : {1, 2, 4}) {
    QRNN qrnn = placed(QRNN(QRNNOptions(3, 4).num_layers(2).window(window).save_prev_x(true)));
    const at::Tensor x = leaf({7, 2, 3});
    std::vector<at::Tensor> streamed;
    std::vector<at::Tensor> continued;
    QRNNState state;
    at::Tensor cell;
    for (const at::Tensor& piece : x.split_with_sizes({0, 2, 1, 0, 4})) {
      std::tie(streamed.emplace_back(), state) = qrnn->stream(piece, state);
      std::tie(continued.emplace_back(), cell) = qrnn(piece, cell);
    }
    qrnn->reset_state();
    const auto whole = qrnn(x);
    expect_same_with_gradients(std::tuple(torch::cat(streamed), state.cell), whole, {x});
    expect_close(std::tuple(torch::cat(continued), cell), whole);
  }
}

TEST_P(Modules, NanPaddingReachesNothing) {
  QRNN qrnn = placed(QRNN(QRNNOptions(3, 4).num_layers(2).window(2).bidirectional(true)));
  const at::Tensor x = leaf({3, 1, 3});
  const at::Tensor padded = torch::cat({x, torch::full_like(x, NAN)});
  const auto [output, cell] = qrnn(padded, at::Tensor(), torch::tensor({3}));
  expect_same_with_gradients(std::tuple(output.slice(0, 0, 3), cell), qrnn(x), qrnn->parameters());
}

/// Runs each row's pieces alone. The rows share their resets.
template <typename Call>
at::Tensor piece_by_piece(const at::Tensor& x, const std::vector<std::int64_t>& sizes,
                          const Call& call) {
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& piece : x.split_with_sizes(sizes)) {
    outputs.push_back(std::get<0>(call(piece)));
  }
  return torch::cat(outputs);
}

TEST_P(Modules, ResetsGiveEachPiecesOwnResults) {
  QRNN qrnn = placed(QRNN(QRNNOptions(3, 4).num_layers(2).window(3).bidirectional(true)));
  QRNNLayer layer = placed(QRNNLayer(QRNNLayerOptions(3, 4).window(2).input_gate(true)));
  DropInLSTM lstm = placed(DropInLSTM(DropInLSTMOptions(3, 4).window(2).proj_size(2)));
  const at::Tensor x = leaf({40, 2, 3});
  const at::Tensor resets =
      torch::zeros({40, 2}, torch::kBool).index_fill(0, torch::tensor({0, 1, 17, 20}), true);
  const at::Tensor none;
  const at::Tensor discarded = torch::full({1, 2, 4}, NAN, x.options());
  const auto expect_pieces = [&](const auto& results, auto& module) {
    expect_same_with_gradients(
        std::get<0>(results),
        piece_by_piece(x, {1, 16, 3, 20}, [&](const at::Tensor& piece) { return module(piece); }),
        {x});
  };
  expect_pieces(qrnn(x, none, none, resets), qrnn);
  expect_pieces(layer(x, discarded, none, resets), layer);
  expect_pieces(layer->stream(x, {discarded, discarded.slice(2, 1)}, none, resets), layer);
  expect_pieces(lstm(x, std::nullopt, none, resets), lstm);
  expect_pieces(lstm->forward_with_history(x, std::nullopt, none, resets), lstm);
}

TEST_P(Modules, RaggedBatchesGiveEachSequencesOwnResults) {
  DropInLSTM lstm =
      placed(DropInLSTM(DropInLSTMOptions(3, 64).num_layers(2).window(3).bidirectional(true)));
  // With this much padding, the real steps are gathered.
  const at::Tensor x = leaf({4000, 3, 3});
  const at::Tensor lengths = torch::tensor({5, 40, 17});
  const auto [output, state] = lstm(x, std::nullopt, lengths);
  const auto [packed, packed_state] = lstm->forward_with_packed_input(
      torch::nn::utils::rnn::pack_padded_sequence(x, lengths, false, false));
  const at::Tensor unpacked = std::get<0>(torch::nn::utils::rnn::pad_packed_sequence(packed));
  for (std::int64_t b = 0; b < 3; ++b) {
    const auto own = [&](const at::Tensor& steps, const DropInLSTMImpl::State& last) {
      return std::tuple(steps.slice(0, 0, lengths[b].item<std::int64_t>()).select(1, b),
                        std::get<0>(last).select(1, b), std::get<1>(last).select(1, b));
    };
    const auto alone = lstm(std::get<0>(own(x, state)));
    expect_same_with_gradients(own(output, state), alone, {x});
    expect_same_with_gradients(own(unpacked, packed_state), alone, {x});
  }
}

TEST_P(Modules, ClonesAreWholeSeparateAndDrawNoRandomNumbers) {
  const QRNNLayer first(QRNNLayerOptions(3, 4).window(2).save_prev_x(true));
  QRNN qrnn(QRNNOptions(3, 4).layers({first, QRNNLayer(4, 4)}));
  const at::Tensor x = torch::randn({5, 2, 3});
  qrnn(x);
  const auto check = [&](auto module, const auto& call) {
    using Impl = std::remove_cvref_t<decltype(*module)>;
    module->eval();
    torch::manual_seed(1);
    const auto clone = std::dynamic_pointer_cast<Impl>(module->clone(device()));
    const at::Tensor draw = torch::rand({4});
    torch::manual_seed(1);
    EXPECT_TRUE(draw.equal(torch::rand({4})));
    EXPECT_FALSE(clone->is_training());
    EXPECT_NE(clone->parameters()[0].data_ptr(), module->parameters()[0].data_ptr());
    clone->to(torch::kDouble);
    const auto expected = call(*module, x);
    expect_close(call(*clone, x.to(device(), torch::kDouble)), expected, 1e-5);
  };
  const auto forward = [](auto& module, const at::Tensor& input) { return module.forward(input); };
  check(qrnn, forward);
  check(QRNN(QRNNOptions(3, 4).num_layers(2).bidirectional(true).zoneout(0.5)), forward);
  check(DropInLSTM(DropInLSTMOptions(3, 4).proj_size(2).forget_bias(1)), forward);
  check(QRNNDecoder(3, 4, 3), [](auto& module, const at::Tensor& input) {
    return module.forward(input, input, input.slice(0, 0, 1));
  });
  qrnn->to(device(), torch::kDouble);
  EXPECT_EQ(first->prev_x.device(), device());
  EXPECT_EQ(first->prev_x.scalar_type(), torch::kDouble);
}

TEST_P(Modules, EightThreadsShareOneModule) {
  QRNN qrnn = placed(QRNN(QRNNOptions(4, 4).num_layers(2).window(2)));
  const at::Tensor x = leaf({600, 2, 4});
  const auto work = [&] { return gradients(qrnn(x), qrnn->parameters()); };
  std::vector<std::future<std::vector<at::Tensor>>> threads(8);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, work);
  }
  for (auto& thread : threads) {
    expect_close(thread.get(), work());
  }
}

ON_CPU_AND_CUDA(Modules);

TEST(ModuleInterface, DefaultArgumentsWorkThroughAnyModule) {
  QRNN qrnn(3, 4);
  const at::Tensor x = torch::randn({5, 2, 3});
  expect_close(torch::nn::AnyModule(qrnn).forward<std::tuple<at::Tensor, at::Tensor>>(x), qrnn(x),
               0);
}

TEST(ModuleInterface, BadOptionsAreRefused) {
  expect_refused([] { QRNN(0, 4); }, "input_size must be at least 1, got 0");
  expect_refused([] { QRNN(QRNNOptions(3, 4).dropout(2)); }, "dropout must be a probability");
  expect_refused([] { QRNN(QRNNOptions(3, 4).zoneout(NAN)); }, "zoneout must be a probability");
  expect_refused([] { QRNN(QRNNOptions(3, 4).window({1, 2})); }, "one per layer");
  expect_refused([] { QRNN(QRNNOptions(3, 4).output_gate(false).input_gate(true)); },
                 "output_gate");
  expect_refused([] { DropInLSTM(DropInLSTMOptions(3, 4).bias(false).forget_bias(1)); },
                 "needs bias");
  expect_refused([] { QRNNDecoder(3, 4, 0); }, "memory_size");
}

TEST(ModuleInterface, ARefusedCallChangesNothing) {
  QRNN qrnn(QRNNOptions(3, 4).num_layers(2).window(2).save_prev_x(true));
  qrnn(torch::randn({5, 2, 3}));
  const QRNNLayerImpl& layer = qrnn->layers->at<QRNNLayerImpl>(0);
  const at::Tensor history = layer.prev_x.clone();
  const at::Tensor x = torch::ones({5, 2, 3});
  const at::Tensor none;
  expect_refused([&] { qrnn(x[0]); }, "input must have 3 dimensions");
  expect_refused([&] { qrnn(none); }, "input must be a tensor");
  expect_refused([&] { qrnn(x.to(torch::kLong)); }, "got int64");
  expect_refused([&] { qrnn(x.to(torch::kDouble)); }, "float32, got float64");
  expect_refused([&] { qrnn(x.slice(1, 1)); }, "reset_state()");
  expect_refused([&] { qrnn(x, torch::ones({2, 1, 4})); }, "[2, 2, 4], got [2, 1, 4]");
  expect_refused([&] { qrnn(x, torch::ones({3, 2, 4})); }, "got [3, 2, 4]");
  expect_refused([&] { qrnn(x, torch::ones({2, 2, 4}, torch::kDouble)); },
                 "hidden must have dtype");
  expect_refused([&] { qrnn(x, none, torch::tensor({6, 1})); }, "[0, 5], got 6");
  expect_refused([&] { qrnn(x, none, torch::tensor({5})); }, "one length per sequence");
  expect_refused([&] { qrnn(x, none, none, torch::ones({5, 2})); }, "resets must have dtype bool");
  expect_refused([&] { qrnn(x, none, none, torch::ones({2, 5}, torch::kBool)); },
                 "resets must have shape [5, 2]");
  expect_refused([&] { qrnn->stream(x, {none, torch::ones({2, 2, 3})}); }, "state.history");
  expect_refused([&] { QRNN(QRNNOptions(3, 4).bidirectional(true))->stream(x); }, "bidirectional");
  EXPECT_TRUE(layer.prev_x.equal(history));
}

/// Fills a tensor that cloning does not copy.
struct WithNoise : torch::nn::Cloneable<WithNoise> {
  WithNoise() { WithNoise::reset(); }
  void reset() override {
    qrnn = register_module("qrnn", QRNN(3, 4));
    noise = torch::full({4}, -1.0).uniform_();
  }
  at::Tensor forward(const at::Tensor& x) { return std::get<0>(qrnn(x)) * (noise >= 0); }

  QRNN qrnn = nullptr;
  at::Tensor noise;
};

TEST(Cloning, LeavesTorchsOperatorsAlone) {
  const auto model = std::make_shared<WithNoise>();
  const at::Tensor x = torch::randn({5, 6, 3});
  const auto options = parallel::DataParallelOptions()
                           .devices({at::kCPU, at::kCPU})
                           .batch_first(false)
                           .output_dims(1);
  expect_close(parallel::data_parallel(model, options, x), model->forward(x), 1e-6);
  EXPECT_FALSE(c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(
      c10::DispatchKey::DeferredInit));
}

TEST(Cloning, KeepsALayersLinearOrdinary) {
  const auto clone = std::dynamic_pointer_cast<QRNNLayerImpl>(QRNNLayer(3, 4)->clone());
  EXPECT_EQ(clone->linear->options.out_features(), 12);
  EXPECT_EQ(clone->linear.get(), clone->children()[0].get());
  EXPECT_TRUE(clone->linear->weight.is_same(clone->parameters()[0]));
}

}  // namespace
}  // namespace torchqrnn::testing
