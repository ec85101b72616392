#include <ATen/record_function.h>
#ifdef TORCHQRNN_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <random>
#include <set>

#include "kernels/cuda/path.h"
#include "kernels/cuda/sm90/tiling.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

namespace sm90 = kernels::cuda::sm90;
using kernels::cuda::BatchSizes;

// This is why the kernel cannot deadlock.
TEST(FusedTiling, EveryJobIsDrawnOnceAndAfterTheOneThatItWaitsFor) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const auto size = [&](unsigned most) -> std::int64_t { return 1 + random() % most; };
  for (int trial = 0; trial < 200; ++trial) {
    const BatchSizes batch{size(600), size(30)};
    const sm90::Tiling tiling =
        sm90::tile_layer(batch, size(1300), 2 + trial % 3, 1, 1 + trial % 2);
    ASSERT_GE(tiling.tokens(), batch.tokens());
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
  const auto is_fused = [](const BatchSizes& batch, std::int64_t features, bool training) {
    const kernels::cuda::LayerSizes sizes{batch, batch.steps, features, 1,       3,
                                          1,     2,           training, features};
    return fits_fused(sizes) && fused_is_faster(sizes, 132);
  };
  EXPECT_TRUE(is_fused({300, 200}, 256, true));
  EXPECT_TRUE(is_fused({300, 200}, 2048, false));
  EXPECT_FALSE(is_fused({40, 16}, 2048, true));    // The library's GEMM is better for few tokens.
  EXPECT_FALSE(is_fused({2, 9000}, 512, false));   // Its segments would be empty.
  EXPECT_FALSE(is_fused({500000, 1}, 64, false));  // Its tiles would be one chain.
  EXPECT_FALSE(is_fused({1 << 20, 1 << 11}, 64, false));
}

/// Only Hopper has the fused kernel, and no card before Ampere the small one.
std::string available(const std::string& path, [[maybe_unused]] at::Device device) {
  int major = 0;
#ifdef TORCHQRNN_WITH_CUDA
  if (device.is_cuda()) {
    EXPECT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), cudaSuccess);
  }
#endif
  const bool is_there = path == "fused" ? major == 9 : major >= (path == "small" ? 8 : 1);
  return is_there ? path : "portable";
}

/// Forces a path, and expects the profiler to see it. Only a single step's is left to the plan.
class OnPath {
 public:
  OnPath(const std::string& path, at::Device device)
      : expected_(available(path, device)),
        callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(note))) {
    setenv("TORCHQRNN_PATH", path == "step" ? "auto" : path.c_str(), 1);
    seen().clear();
  }
  OnPath(const OnPath&) = delete;
  OnPath& operator=(const OnPath&) = delete;
  ~OnPath() {
    at::removeCallback(callback_);
    unsetenv("TORCHQRNN_PATH");
    EXPECT_TRUE(seen().contains("torchqrnn::" + expected_ + "_forward"));
    EXPECT_EQ(seen().contains("torchqrnn::fused_forward"), expected_ == "fused");
  }

 private:
  static std::set<std::string>& seen() {
    thread_local std::set<std::string> names;
    return names;
  }

  static std::unique_ptr<at::ObserverContext> note(const at::RecordFunction& call) {
    seen().insert(call.name());
    return nullptr;
  }

  std::string expected_;
  at::CallbackHandle callback_;
};

// Against float64 on the CPU. compute-sanitizer runs these, so they reach every kernel of a layer,
// aligned and not.
class Paths : public OnDevices {
 protected:
  /// On the fused path, only the input's gradient needs a product from cuBLAS.
  static void expect_halves_equal_float64(const char* path, std::int64_t steps,
                                          bool with_products = true) {
    const OnPath forced(path, device());
    const bool trains = steps > 1;
    const at::AutoGradMode mode(trains);
    for (int trial = 0; trial < 6; ++trial) {
      SCOPED_TRACE(trial);
      const at::ScalarType dtype = trial < 3 ? torch::kBFloat16 : torch::kHalf;
      const std::int64_t units = trial % 2 == 0 ? 72 : 37;
      const std::int64_t features = trial % 4 < 2 ? 40 : 13;
      QRNN qrnn(QRNNOptions(features, units)
                    .window(2)
                    .bidirectional(true)
                    .output_gate(trial % 3 > 0)
                    .input_gate(trial % 3 > 1));
      qrnn->to(dtype);
      QRNN exact(std::dynamic_pointer_cast<QRNNImpl>(qrnn->clone()));
      exact->to(torch::kDouble);
      qrnn->to(device());
      const at::Tensor x = torch::randn({steps, 3, features}, dtype).requires_grad_(trains);
      const at::Tensor cell = torch::randn({2, 3, units}, dtype);
      const at::Tensor lengths =
          trains ? torch::tensor({steps, std::int64_t{0}, steps / 2}) : at::Tensor();
      const at::Tensor resets = trains && trial > 1 ? torch::rand({steps, 3}) < 0.02 : at::Tensor();
      const auto actual = qrnn(x.to(device()), cell.to(device()), lengths, resets);
      const auto expected = exact(x.to(torch::kDouble), cell.to(torch::kDouble), lengths, resets);
      const double tolerance = dtype == torch::kHalf ? 0x1p-9 : 0x1p-6;
      expect_close(actual, expected, tolerance);
      const auto sources = [&](const QRNN& module) {
        std::vector<at::Tensor> all = module->parameters();
        if (with_products) {
          all.push_back(x);
        }
        return all;
      };
      if (trains) {
        expect_close(gradients(actual, sources(qrnn)), gradients(expected, sources(exact)),
                     tolerance);
      }
    }
  }

  static void expect_two_stages_equal_float64(const char* path, std::int64_t steps,
                                              bool with_products = true) {
    const OnPath forced(path, device());
    for (const std::int64_t units : {80, 37}) {
      expect_lstm_equals_float64(
          DropInLSTM(DropInLSTMOptions(13, units).bidirectional(true).stages(2)), steps, 0x1p-9,
          with_products);
      // A turn's error adds up over the steps that a cell remembers.
      expect_lstm_equals_float64(QuasiLSTM(QuasiLSTMOptions(13, units).bidirectional(true)), steps,
                                 0x1p-7, with_products);
    }
  }

  template <typename Layer>
  static void expect_packed_equals_float64(Layer exact, double tolerance,
                                           bool with_products = true) {
    Layer layer(std::dynamic_pointer_cast<typename Layer::Impl>(exact->clone(device())));
    exact->to(torch::kDouble);
    const at::Tensor x = torch::randn({700, 5, layer->options.input_size()}).requires_grad_();
    const auto run = [&](Layer& module, const at::Tensor& padded) {
      return module->forward_with_packed_input(torch::nn::utils::rnn::pack_padded_sequence(
          padded, torch::tensor({700, 690, 513, 160, 2})));
    };
    const auto actual = run(layer, x.to(device()));
    const auto expected = run(exact, x.to(torch::kDouble));
    if (with_products) {
      expect_same_with_gradients(actual, expected, {x}, tolerance);
    }
    expect_close(gradients(actual, layer->parameters()), gradients(expected, exact->parameters()),
                 tolerance);
  }

  template <typename Layer>
  static void expect_lstm_equals_float64(Layer lstm, std::int64_t steps, double tolerance,
                                         bool with_products = true) {
    const std::int64_t units = lstm->options.hidden_size();
    lstm->to(torch::kHalf);
    Layer exact(std::dynamic_pointer_cast<typename Layer::Impl>(lstm->clone()));
    exact->to(torch::kDouble);
    lstm->to(device());
    const at::Tensor x = torch::randn({steps, 3, 13}, torch::kHalf).requires_grad_();
    const at::Tensor state =
        torch::randn({2, 2 * lstm->options.num_layers(), 3, units}, torch::kHalf).requires_grad_();
    const at::Tensor resets = steps > 1 ? torch::rand({steps, 3}) < 0.02 : at::Tensor();
    const auto run = [&](Layer& module, auto place) {
      return module(x.to(place), std::tuple(state[0].to(place), state[1].to(place)), at::Tensor(),
                    resets);
    };
    const auto actual = run(lstm, device());
    const auto expected = run(exact, torch::kDouble);
    expect_close(actual, expected, tolerance);
    if (at::GradMode::is_enabled()) {
      const auto sources = [&](const Layer& module) {
        std::vector<at::Tensor> all = with_products ? std::vector{x} : module->parameters();
        all.push_back(state);
        return all;
      };
      expect_close(gradients(actual, sources(lstm)), gradients(expected, sources(exact)),
                   tolerance);
    }
  }
};

TEST_P(Paths, PortableHalvesWithProducts) {
  expect_halves_equal_float64("portable", 150);
}

TEST_P(Paths, FusedHalvesWithProducts) {
  expect_halves_equal_float64("fused", 150);
}

TEST_P(Paths, TheFusedKernelsAlone) {
  expect_halves_equal_float64("fused", 150, /*with_products=*/false);
}

TEST_P(Paths, ASingleStep) {
  expect_halves_equal_float64("step", 1);
}

TEST_P(Paths, TwoStagesWithTheFusedKernelsAlone) {
  expect_two_stages_equal_float64("fused", 150, /*with_products=*/false);
}

TEST_P(Paths, TwoStagesInInferenceWithTheFusedAndStepKernelsAlone) {
  const at::NoGradGuard no_grad;
  for (const auto& [path, steps] : {std::pair("fused", 150), {"step", 1}}) {
    expect_two_stages_equal_float64(path, steps);
  }
}

TEST_P(Paths, TwoStagesWithProducts) {
  for (const char* path : {"portable", "fused"}) {
    expect_two_stages_equal_float64(path, 150);
  }
}

TEST_P(Paths, ASmallStackInOneLaunch) {
  const OnPath forced("small", device());
  for (const std::int64_t units : {48, 37}) {
    for (const std::int64_t steps : {9, 150}) {
      expect_lstm_equals_float64(
          QuasiLSTM(QuasiLSTMOptions(13, units).num_layers(3).bidirectional(true)), steps, 0x1p-6);
    }
  }
}

TEST_P(Paths, APackedBatchInOneLaunch) {
  const OnPath forced("small", device());
  expect_packed_equals_float64(
      QuasiGRU(QuasiGRUOptions(13, 37).num_layers(2).window(2).bidirectional(true)), 0x1p-7);
}

TEST_P(Paths, APackedBatchInTf32WithTheFusedKernelsAlone) {
  const OnPath forced("fused", device());
  expect_packed_equals_float64(QuasiGRU(QuasiGRUOptions(37, 150).window(2)), 0x1p-8,
                               /*with_products=*/false);
}

TEST_P(Paths, APackedBatchInTf32WithProducts) {
  for (const char* path : {"portable", "fused"}) {
    const OnPath forced(path, device());
    // Large enough for both operands to be transposed.
    expect_packed_equals_float64(DropInLSTM(DropInLSTMOptions(301, 350).bidirectional(true)),
                                 0x1p-9);
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, Paths, ::testing::Values(Devices{at::Device("cuda:0")}));

}  // namespace
}  // namespace torchqrnn::testing
