// What QuasiLSTM and QuasiGRU have beyond the cases that both languages run.
#include <torch/nn/modules/container/any.h>
#include <torch/nn/modules/rnn.h>
#include <torch/serialize.h>

#include <sstream>

#include "support.h"

namespace torchqrnn::testing {
namespace {

TEST(Quasi, TakesTorchsOptions) {
  EXPECT_EQ(c10::str(QuasiGRU(torch::nn::GRUOptions(3, 5).num_layers(2).batch_first(true))),
            "torchqrnn::QuasiGRU(input_size=3, hidden_size=5, num_layers=2, batch_first=true)");
  EXPECT_EQ(
      c10::str(QuasiLSTM(QuasiLSTMOptions(torch::nn::LSTMOptions(3, 5).proj_size(2)).window(2))),
      "torchqrnn::QuasiLSTM(input_size=3, hidden_size=5, proj_size=2, window=2)");
  expect_refused([] { QuasiGRU(3, 1); }, "hidden_size must be at least 2");
  QuasiGRU gru(3, 5);
  const at::Tensor x = torch::randn({4, 2, 3});
  expect_close(torch::nn::AnyModule(gru).forward<std::tuple<at::Tensor, at::Tensor>>(x), gru(x));
}

TEST(Quasi, AnArchiveLoadsOnlyIntoItsOwnKind) {
  const auto layers = [] {
    return std::vector<std::shared_ptr<torch::nn::Module>>{
        QuasiLSTM(3, 4).ptr(), DropInLSTM(DropInLSTMOptions(3, 4).stages(2)).ptr(),
        torch::nn::LSTM(3, 4).ptr()};
  };
  for (int source = 0; source < 3; ++source) {
    const auto saved = layers()[source];
    std::stringstream archive;
    torch::save(saved, archive);
    for (int target = 0; target < 2; ++target) {
      auto module = layers()[target];
      const at::Tensor before = module->parameters()[0].clone();
      const auto load = [&] { torch::load(module, archive.seekg(0)); };
      target == source ? load() : expect_refused(load, "does not fit");
      EXPECT_TRUE(
          module->parameters()[0].equal(target == source ? saved->parameters()[0] : before));
    }
  }
}

TEST(Quasi, AStateDictHoldsParametersAlone) {
  const QuasiGRU saved(3, 8);
  StateDict tensors = state_dict(*saved);
  EXPECT_TRUE(saved->buffers().empty());
  EXPECT_EQ(tensors.keys(), saved->named_parameters().keys());

  // Format 3 has a marker too.
  tensors.insert("_extra_state", torch::zeros({2}));
  QuasiGRU loaded(3, 8);
  load_state_dict(*loaded, tensors);
  expect_close(loaded->parameters(), saved->parameters(), 0);
  expect_refused([&] { load_state_dict(*DropInLSTM(DropInLSTMOptions(3, 4).stages(2)), tensors); },
                 "belong to a QuasiLSTM or a QuasiGRU");
  expect_refused([&] { load_state_dict(*loaded, state_dict(*torch::nn::GRU(3, 8))); }, "retrained");
}

TEST(Quasi, AWindowNeverLosesItsHistoryUnasked) {
  const at::Tensor x = torch::randn({5, 2, 3});
  const at::Tensor h = torch::randn({1, 2, 4});
  const auto packed = torch::nn::utils::rnn::pack_padded_sequence(x, torch::tensor({5, 3}));
  QuasiLSTM lstm(QuasiLSTMOptions(3, 4).window(2));
  QuasiGRU gru(QuasiGRUOptions(3, 4).window(2).carry_history(true));
  DropInLSTM drop_in(DropInLSTMOptions(3, 4).window(2));
  expect_refused([&] { lstm(x, std::tuple(h, h)); }, "carry_history(false)");
  expect_refused([&] { lstm->forward_with_packed_input(packed, std::tuple(h, h)); },
                 "carry_history");
  expect_refused([&] { gru(x, h); }, "forward_with_history");
  expect_refused([&] { drop_in(x, std::tuple(h, h)); }, "carry_history");

  gru->options.carry_history(false);
  const auto from_zeros = gru->forward_with_history(x, std::tuple(h, torch::zeros({1, 2, 3})));
  expect_close(std::get<0>(gru(x, h)), std::get<0>(from_zeros), 1e-6);
}

TEST(Quasi, AStateIsAsPreciseAsTheGivenOne) {
  QuasiLSTM lstm(QuasiLSTMOptions(3, 4).window(2));
  lstm->to(torch::kBFloat16);
  const at::Tensor x = torch::randn({5, 2, 3}, torch::kBFloat16);
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kFloat}) {
    const at::Tensor h = torch::randn({1, 2, 4}, dtype);
    const auto [output, state] =
        lstm->forward_with_history(x, std::tuple(h, h, torch::randn({1, 2, 3}, dtype)));
    EXPECT_EQ(output.scalar_type(), torch::kBFloat16);
    for (const at::Tensor& part : all_tensors(state)) {
      EXPECT_EQ(part.scalar_type(), dtype);
    }
  }
}

TEST(Quasi, APipelineEqualsTheModule) {
  QuasiGRU gru(QuasiGRUOptions(3, 5).num_layers(2).window(2));
  gru->to(torch::kDouble);
  const at::Tensor x = torch::randn({9, 2, 3}, torch::kDouble).requires_grad_();
  const auto state = std::get<1>(gru->forward_with_history(x.detach().flip(0)));
  const auto detached = std::tuple(std::get<0>(state).detach(), std::get<1>(state).detach());
  parallel::Pipeline pipeline(gru, {torch::kCPU, torch::kCPU});
  expect_same_with_gradients(pipeline(x), gru(x), {x});
  expect_same_with_gradients(pipeline(x, detached), gru->forward_with_history(x, detached), {x});
}

}  // namespace
}  // namespace torchqrnn::testing
