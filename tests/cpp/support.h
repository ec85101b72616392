#pragma once

#include <gtest/gtest.h>
#include <torch/cuda.h>
#include <torchqrnn/torchqrnn.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "results.h"

namespace torchqrnn::testing {

inline int gpu_count() {
  return build_info().cuda.empty() ? 0 : static_cast<int>(torch::cuda::device_count());
}

/// The parameter is a list of devices. Instances are named cpu, cuda and two_gpus.
class OnDevices : public ::testing::TestWithParam<std::vector<at::Device>> {
 protected:
  void SetUp() override {
    for (const at::Device& device : GetParam()) {
      if (device.is_cuda() && device.index() >= gpu_count()) {
        ASSERT_EQ(std::getenv("TORCHQRNN_NO_SKIPS"), nullptr) << "needs " << device;
        GTEST_SKIP() << "needs " << device;
      }
    }
    torch::manual_seed(0);
  }

  static at::Device device() { return GetParam().front(); }

  static at::Tensor leaf(at::IntArrayRef shape) {
    return torch::randn(shape, torch::kDouble).to(device()).requires_grad_();
  }

  template <typename Holder>
  static Holder placed(Holder module) {
    module->to(device(), torch::kDouble);
    return module;
  }
};

using Devices = std::vector<at::Device>;

#define ON_CPU_AND_CUDA(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(cpu, Suite, ::testing::Values(Devices{at::kCPU})); \
  INSTANTIATE_TEST_SUITE_P(cuda, Suite, ::testing::Values(Devices{at::Device("cuda:0")}))

/// `tolerance` is relative to the largest expected element.
template <typename Actual, typename Expected>
void expect_close(const Actual& actual, const Expected& expected, double tolerance = 1e-11) {
  const std::vector<at::Tensor> got = all_tensors(actual);
  const std::vector<at::Tensor> wanted = all_tensors(expected);
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t index = 0; index < got.size(); ++index) {
    ASSERT_EQ(got[index].sizes(), wanted[index].sizes()) << "tensor " << index;
    if (got[index].numel() > 0) {
      const at::Tensor exact = wanted[index].to(got[index].device(), torch::kDouble);
      EXPECT_LE((got[index] - exact).abs().max().item<double>(),
                tolerance * exact.abs().max().item<double>())
          << "tensor " << index;
    }
  }
}

template <typename Actual, typename Expected>
void expect_same_with_gradients(const Actual& actual, const Expected& expected,
                                const std::vector<at::Tensor>& sources, double tolerance = 1e-11) {
  expect_close(actual, expected, tolerance);
  expect_close(gradients(actual, sources), gradients(expected, sources), tolerance);
}

template <typename Function>
void expect_refused(const Function& function, const std::string& message) {
  try {
    function();
    ADD_FAILURE() << "no error with: " << message;
  } catch (const c10::Error& error) {
    EXPECT_NE(error.msg().find(message), std::string::npos) << error.msg();
  }
}

}  // namespace torchqrnn::testing
