// DistributedDataParallel as it comes, and its process group.
#include <ATen/autocast_mode.h>

#include "checks.h"

namespace torchqrnn::testing {
namespace {

struct Everything : torch::nn::Module {
  explicit Everything(std::uint64_t seed, at::Device device, at::ScalarType dtype) {
    torch::manual_seed(seed);
    causal = register_module("causal",
                             QRNN(QRNNOptions(4, 4).num_layers(2).window(2).save_prev_x(true)));
    encoder = register_module("encoder", QRNN(QRNNOptions(4, 2).bidirectional(true).window(3)));
    decoder = register_module("decoder", QRNNDecoder(4, 6, 4));
    lstm = register_module("lstm", DropInLSTM(6, 4));
    quasi = register_module("quasi", QuasiLSTM(6, 4));
    h_0 = register_parameter("h_0", torch::randn({1, 1, 4}));
    c_0 = register_parameter("c_0", torch::randn({1, 1, 4}));
    offset = register_buffer("offset", torch::randn({4}));
    Everything::to(device, dtype);
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& lengths) {
    const auto [memory, last] = encoder(x + offset, at::Tensor(), lengths);
    const at::Tensor y =
        std::get<0>(decoder(std::get<0>(causal(x)), memory, last, QRNNState(), lengths));
    const std::tuple state(h_0.expand({1, x.size(1), 4}), c_0.expand({1, x.size(1), 4}));
    return (std::get<0>(lstm(y, state)) + std::get<0>(quasi(y, state))).sin().mean();
  }

  QRNN causal = nullptr;
  QRNN encoder = nullptr;
  QRNNDecoder decoder = nullptr;
  DropInLSTM lstm = nullptr;
  QuasiLSTM quasi = nullptr;
  at::Tensor h_0;
  at::Tensor c_0;
  at::Tensor offset;
};

void reaches_one_process(const ProcessGroup& group, at::Device device,
                         const DistributedOptions& options) {
  Everything alone(0, device, torch::kDouble);
  // The other ranks start elsewhere, and must be given rank 0's values.
  DistributedDataParallel wrapped(
      std::make_shared<Everything>(group->getRank(), device, torch::kDouble), group, options);
  torch::optim::SGD alone_optimizer(alone.parameters(), 0.5);
  torch::optim::SGD optimizer(wrapped.module->parameters(), 0.5);
  const at::Tensor lengths = torch::tensor({5, 2, 0, 4});
  const auto share = [&](const at::Tensor& tensor, int dim) {
    return tensor.chunk(group->getSize(), dim)[group->getRank()];
  };
  torch::manual_seed(1);
  for (int step = 0; step < 3; ++step) {
    alone_optimizer.zero_grad();
    optimizer.zero_grad();
    const at::Tensor batches = torch::randn({2, 5, 4, 4}, torch::kDouble).to(device);
    alone.forward(batches[0], lengths).backward();
    {
      const auto no_sync = wrapped.no_sync();
      wrapped(share(batches[0], 1), share(lengths, 0)).backward();
    }
    TORCH_CHECK(group->getSize() == 1 || !wrapped.module->c_0.grad().allclose(alone.c_0.grad()),
                "no_sync reduced the gradients");
    alone.forward(batches[1], lengths).backward();
    wrapped(share(batches[1], 1), share(lengths, 0)).backward();
    alone_optimizer.step();
    optimizer.step();
    save_and_resume(wrapped.module);
  }
  require_same_weights(*wrapped.module, alone);
}

void ddp(const ProcessGroup& group, at::Device device) {
  reaches_one_process(group, device, {});
  reaches_one_process(group, device, DistributedOptions().bucket_bytes(512));
}

void ddp_under_autocast(const ProcessGroup& group, at::Device device) {
  Everything alone(0, device, torch::kFloat);
  DistributedDataParallel wrapped(std::make_shared<Everything>(0, device, torch::kFloat), group);
  const at::Tensor x = torch::randn({5, 2, 4}).to(device);
  at::autocast::set_autocast_dtype(device.type(), torch::kBFloat16);
  at::autocast::set_autocast_enabled(device.type(), true);
  const at::Tensor loss =
      alone.forward(x, torch::tensor({5, 2})) + wrapped(x, torch::tensor({5, 2}));
  at::autocast::set_autocast_enabled(device.type(), false);
  at::autocast::clear_cache();
  loss.backward();
  for (const auto& parameter : wrapped.module->named_parameters()) {
    require_close(parameter->grad(), alone.named_parameters()[parameter.key()].grad(), 1e-5);
  }
}

void different_models(const ProcessGroup& group, at::Device device) {
  for (const QRNNOptions& options :
       {QRNNOptions(4, 4 + group->getRank()), QRNNOptions(4, 4).num_layers(1 + group->getRank())}) {
    QRNN qrnn(options);
    qrnn->to(device);
    require_failure([&] { return DistributedDataParallel(qrnn, group); },
                    "where rank 1 has 'layers.");
  }
}

void rank_1_dies(const ProcessGroup& group, at::Device /*device*/) {
  DistributedDataParallel wrapped(QRNN(4, 4), group);
  if (group->getRank() == 1) {
    std::_Exit(0);
  }
  require_failure([&] { std::get<0>(wrapped(torch::ones({3, 2, 4}))).sum().backward(); }, "gloo");
}

void fails_once(const ProcessGroup& group, at::Device /*device*/) {
  const DistributedDataParallel wrapped(QRNN(4, 4), group);
  TORCH_CHECK(c10::utils::get_env("TORCHELASTIC_RESTART_COUNT") != "0", "failing, as planned");
}

void nccl(const ProcessGroup& group, at::Device device) {
  TORCH_CHECK(group->getBackend(at::kCUDA)->getBoundDeviceId() == device, "the device is unbound");
  const torch::nn::Embedding sparse(torch::nn::EmbeddingOptions(3, 4).sparse(true));
  require_failure([&] { return DistributedDataParallel(placed(sparse, device), group); }, "sparse");
}

}  // namespace

Scenarios ddp_scenarios() {
  return {{"ddp", ddp},
          {"ddp_under_autocast", ddp_under_autocast},
          {"different_models", different_models},
          {"rank_1_dies", rank_1_dies},
          {"fails_once", fails_once},
          {"nccl", nccl}};
}

}  // namespace torchqrnn::testing
