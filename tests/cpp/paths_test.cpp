#include <random>
#include <set>

#include "kernels/cuda/path.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

namespace sm90 = kernels::cuda::sm90;

kernels::Sequences whole_rows(std::int64_t steps, std::int64_t batch, std::int64_t units) {
  kernels::Sequences rows;
  rows.steps = steps;
  rows.batch = batch;
  rows.units = units;
  return rows;
}

// This is why the kernel cannot deadlock.
TEST(FusedTiling, EveryJobIsDrawnOnceAndAfterTheOneThatItWaitsFor) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const auto size = [&](unsigned most) -> std::int64_t { return 1 + random() % most; };
  for (int trial = 0; trial < 200; ++trial) {
    const kernels::Sequences rows = whole_rows(size(600), size(30), size(1300));
    const sm90::Tiling tiling = sm90::tile_layer(rows, 2 + trial % 3, 1, 1 + trial % 2);
    ASSERT_GE(tiling.tokens(), rows.steps * rows.batch);
    const auto opens_a_sequence = [&](int tile) {
      return tile >= tiling.tiles || tile * sm90::kTileSegments % tiling.sequence_segments == 0;
    };
    for (const bool backward : {false, true}) {
      std::set<std::pair<int, int>> drawn;
      for (int turn = 0; turn < tiling.tickets() * sm90::kClusterBlocks; ++turn) {
        const auto [tile, column] =
            tiling.job(turn / sm90::kClusterBlocks, turn % sm90::kClusterBlocks, backward);
        ASSERT_TRUE(tile >= 0 && tile < tiling.paired_tiles() && column < tiling.columns());
        ASSERT_TRUE(opens_a_sequence(backward ? tile + 1 : tile) ||
                    drawn.contains({backward ? tile + 1 : tile - 1, column}));
        ASSERT_TRUE(drawn.emplace(tile, column).second);
      }
      ASSERT_EQ(drawn.size(), tiling.paired_tiles() * tiling.columns());
      ASSERT_LT(tiling.job(tiling.tickets(), 0, backward).tile, 0);
    }
  }
}

TEST(FusedTiling, ThePlanLeavesWhatItWouldLoseOrCannotIndex) {
  const auto is_fused = [](const kernels::Sequences& rows, std::int64_t features, bool training) {
    const kernels::cuda::LayerSizes sizes{rows, rows.steps, features, 1, 3, 1, 2, training};
    return fits_fused(sizes) && fused_is_faster(sizes, 132);
  };
  EXPECT_TRUE(is_fused(whole_rows(300, 200, 384), 256, true));
  EXPECT_TRUE(is_fused(whole_rows(300, 200, 2048), 2048, false));
  EXPECT_FALSE(is_fused(whole_rows(300, 200, 2048), 2048, true));  // It would multiply twice.
  EXPECT_FALSE(is_fused(whole_rows(2, 9000, 512), 512, false));    // Its segments would be empty.
  EXPECT_FALSE(is_fused(whole_rows(500000, 1, 64), 64, false));    // Its tiles would be one chain.
  EXPECT_FALSE(is_fused(whole_rows(1 << 20, 1 << 11, 64), 64, false));
}

class Paths : public OnDevices {
 protected:
  void TearDown() override { unsetenv("TORCHQRNN_PATH"); }
};

// compute-sanitizer runs these, so they reach every kernel of a layer, aligned and not.
TEST_P(Paths, EqualFloat64OnTheCpu) {
  int trial = 0;
  for (const char* path : {"portable", "fused", "auto"}) {
    setenv("TORCHQRNN_PATH", path, 1);
    const bool single_step = path == std::string_view("auto");
    for (const at::ScalarType dtype : {torch::kBFloat16, torch::kHalf}) {
      for (int gates = 2; gates <= 4; ++gates, ++trial) {
        SCOPED_TRACE(c10::str(path, " ", dtype, " ", gates));
        const std::int64_t units = trial % 2 == 0 ? 72 : 37;
        const std::int64_t features = trial % 4 < 2 ? 40 : 13;
        const QRNNOptions options = QRNNOptions(features, units)
                                        .window(2)
                                        .bidirectional(true)
                                        .output_gate(gates > 2)
                                        .input_gate(gates > 3);
        QRNN qrnn(options);
        qrnn->to(dtype);
        QRNN exact(std::dynamic_pointer_cast<QRNNImpl>(qrnn->clone()));
        exact->to(torch::kDouble);
        qrnn->to(device());
        const std::int64_t steps = single_step ? 1 : 150;
        const at::Tensor x = torch::randn({steps, 3, features}, dtype).requires_grad_(!single_step);
        const at::Tensor cell = torch::randn({2, 3, units}, dtype);
        const at::Tensor lengths = single_step ? at::Tensor() : torch::tensor({150, 0, 77});
        const at::Tensor resets =
            single_step || trial % 3 == 0 ? at::Tensor() : torch::rand({steps, 3}) < 0.02;
        const at::AutoGradMode trains(!single_step);
        const auto actual = qrnn(x.to(device()), cell.to(device()), lengths, resets);
        const auto expected = exact(x.to(torch::kDouble), cell.to(torch::kDouble), lengths, resets);
        const double tolerance = dtype == torch::kHalf ? 0x1p-9 : 0x1p-6;
        expect_close(actual, expected, tolerance);
        if (!single_step) {
          expect_close(gradients(actual, {x}), gradients(expected, {x}), tolerance);
          expect_close(gradients(actual, qrnn->parameters()),
                       gradients(expected, exact->parameters()), tolerance);
        }
      }
    }
  }
}

TEST_P(Paths, APackedBatchInTf32EqualsFloat64OnTheCpu) {
  for (const char* path : {"portable", "fused"}) {
    setenv("TORCHQRNN_PATH", path, 1);
    // Large enough for both operands to be transposed.
    DropInLSTM exact(DropInLSTMOptions(301, 350).bidirectional(true));
    DropInLSTM lstm(std::dynamic_pointer_cast<DropInLSTMImpl>(exact->clone(device())));
    exact->to(torch::kDouble);
    const at::Tensor x = torch::randn({700, 5, 301}).requires_grad_();
    const auto run = [&](DropInLSTM& module, const at::Tensor& padded) {
      return module->forward_with_packed_input(torch::nn::utils::rnn::pack_padded_sequence(
          padded, torch::tensor({700, 690, 513, 160, 2})));
    };
    const auto actual = run(lstm, x.to(device()));
    const auto expected = run(exact, x.to(torch::kDouble));
    expect_same_with_gradients(actual, expected, {x}, 0x1p-9);
    expect_close(gradients(actual, lstm->parameters()), gradients(expected, exact->parameters()),
                 0x1p-9);
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, Paths, ::testing::Values(Devices{at::Device("cuda:0")}));

}  // namespace
}  // namespace torchqrnn::testing
