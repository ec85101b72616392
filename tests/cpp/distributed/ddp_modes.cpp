// DistributedDataParallel's options, and what can happen to its module.
#include "checks.h"

namespace torchqrnn::testing {
namespace {

struct Sometimes : torch::nn::Module {
  Sometimes(at::Device device, bool sparse) {
    torch::manual_seed(0);
    embed = register_module("embed",
                            torch::nn::Embedding(torch::nn::EmbeddingOptions(9, 4).sparse(sparse)));
    lstm = register_module("lstm", QuasiLSTM(4, 4));
    extra = register_module("extra", QRNN(4, 4));
    ignored = register_module("ignored", QRNN(4, 4));
    calls = register_buffer("calls", torch::zeros({}));
    Sometimes::to(device, torch::kDouble);
  }

  /// Returns the loss, and a result that it leaves out unless it `uses_all`.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& tokens, bool uses_extra,
                                             bool uses_all = false) {
    calls += tokens.size(0);
    const at::Tensor y = std::get<0>(lstm(embed(tokens)));
    const at::Tensor other = std::get<0>(ignored(y)).mean();
    const at::Tensor loss = (uses_extra ? std::get<0>(extra(y)) : y).sin().mean();
    return {uses_all ? loss + other : loss, other};
  }

  torch::nn::Embedding embed = nullptr;
  QuasiLSTM lstm = nullptr;
  QRNN extra = nullptr;
  QRNN ignored = nullptr;
  at::Tensor calls;
};

auto wrap(const ProcessGroup& group, at::Device device, const DistributedOptions& options = {},
          bool sparse = false) {
  return DistributedDataParallel(std::make_shared<Sometimes>(device, sparse), group, options);
}

at::Tensor draw_tokens(at::IntArrayRef shape, at::Device device) {
  return torch::randint(9, shape, torch::kLong).to(device);
}

/// Rank r has 2r batches. With `is_irregular`, the embedding is sparse, only rank 1 uses the extra
/// layer, and none the ignored one.
void train_unevenly(const ProcessGroup& group, at::Device device, bool is_irregular,
                    const parallel::JoinOptions& options) {
  const int ranks = group->getSize();
  auto wrapped =
      wrap(group, device, DistributedOptions().find_unused_parameters(is_irregular), is_irregular);
  Sometimes alone(device, is_irregular);
  const at::Tensor tokens = draw_tokens({2L * ranks, ranks, 5, 2}, device);
  const auto loss = [&](auto& model, int step, int rank) {
    return std::get<0>(
        model.forward(tokens[step][rank], rank == 1 || !is_irregular, !is_irregular));
  };
  const auto step_alone = [&](int step, int first_rank) {
    at::Tensor sum = torch::zeros({}, device);
    for (int rank = first_rank; rank < ranks; ++rank) {
      sum = sum + loss(alone, step, rank);
    }
    descend(alone, sum / (options.divide_by_initial_world_size() ? ranks : ranks - first_rank));
  };
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int step = 0; step < 2 * (ranks - 1); ++step) {
      step_alone(step, step / 2 + 1);
    }
    wrapped.join(
        [&] {
          for (int step = 0; step < 2 * group->getRank(); ++step) {
            descend(*wrapped.module, loss(wrapped, step, group->getRank()));
          }
        },
        options);
    save_and_resume(wrapped.module);
    step_alone(0, 0);
    descend(*wrapped.module, loss(wrapped, 0, group->getRank()));
    require_same_weights(*wrapped.module, alone);
  }
}

void ddp_with_unused_sparse_and_uneven(const ProcessGroup& group, at::Device device) {
  train_unevenly(group, device, true, {});
  train_unevenly(group, device, false, {});
}

void ddp_join_options(const ProcessGroup& group, at::Device device) {
  train_unevenly(group, device, false, parallel::JoinOptions().divide_by_initial_world_size(false));
  auto wrapped = wrap(group, device);
  const auto train = [&] {
    for (int step = 0; step <= group->getRank(); ++step) {
      descend(*wrapped.module, std::get<0>(wrapped(draw_tokens({5, 2}, device), true, true)));
    }
  };
  const auto join = [&] {
    wrapped.join(train, parallel::JoinOptions().throw_on_early_termination(true));
  };
  group->getSize() > 1 ? require_failure(join, "run out of batches") : join();
}

void ddp_after_changes(const ProcessGroup& group, at::Device device) {
  auto wrapped = wrap(group, device);
  Sometimes alone(device, false);
  const at::Tensor tokens = draw_tokens({5, 4}, device);
  const auto step = [&] {
    descend(*wrapped.module, std::get<0>(wrapped(own_piece(tokens, 1, group), true, true)));
  };
  // One rank alone may lose its accumulators.
  for (int changed = 0; changed < group->getSize(); ++changed) {
    if (group->getRank() == changed) {
      wrapped.module->to(device, torch::kDouble);
      save_and_resume(wrapped.module);
    }
    step();
    descend(alone, std::get<0>(alone.forward(tokens, true, true)));
  }
  require_same_weights(*wrapped.module, alone);
  wrapped.module->register_parameter("late", torch::ones({1}));
  require_failure(step, "'late' was added");
  wrapped.module->to(torch::kFloat);
  require_failure(step, "wrapped 'embed.weight' as [9, 4] double");
}

void ddp_names_unused(const ProcessGroup& group, at::Device device) {
  auto wrapped = wrap(group, device);
  const at::Tensor tokens = draw_tokens({5, 2}, device);
  std::get<0>(wrapped(tokens, false, true)).backward();
  require_failure([&] { wrapped(tokens, false, true); },
                  "no gradient to extra.layers.0.linear.weight");
  auto finding = wrap(group, device, DistributedOptions().find_unused_parameters(true));
  require_failure([&] { finding.run([](Sometimes&) { return 0; }); }, "found none");
}

void ddp_buffers(const ProcessGroup& group, at::Device device) {
  auto wrapped = wrap(group, device);
  std::get<0>(wrapped(draw_tokens({3 + group->getRank(), 2}, device), true, true)).backward();
  wrapped.module->eval();
  const torch::NoGradGuard no_grad;
  wrapped(draw_tokens({10, 2}, device), true);
  TORCH_CHECK(wrapped.module->calls.item<double>() == 13, "the buffer is not rank 0's");
  // Later calls make no collective, so a rank may evaluate more batches than another.
  for (int batch = 0; batch < group->getRank(); ++batch) {
    wrapped(draw_tokens({10, 2}, device), true);
  }
}

void ddp_over_a_pipeline(const ProcessGroup& group, at::Device device) {
  const auto build = [&] {
    torch::manual_seed(0);
    return placed(QuasiLSTM(QuasiLSTMOptions(4, 4).num_layers(2).window(2)), device);
  };
  const at::Device other =
      device.is_cuda() ? at::Device(at::kCUDA, device.index() == 0 ? 1 : 0) : device;
  DistributedDataParallel wrapped(
      std::make_shared<parallel::Pipeline<QuasiLSTMImpl>>(build(), std::vector{device, other}),
      group);
  QuasiLSTM alone = build();
  for (const at::Tensor& x : torch::randn({3, 9, 4, 4}, torch::kDouble).to(device).unbind()) {
    descend(*alone, mean_loss(alone(x)));
    descend(*wrapped.module, mean_loss(wrapped(own_piece(x, 1, group))));
    save_and_resume(wrapped.module);
  }
  require_same_weights(*wrapped.module, *alone);
}

}  // namespace

Scenarios ddp_mode_scenarios() {
  return {{"ddp_with_unused_sparse_and_uneven", ddp_with_unused_sparse_and_uneven},
          {"ddp_join_options", ddp_join_options},
          {"ddp_after_changes", ddp_after_changes},
          {"ddp_names_unused", ddp_names_unused},
          {"ddp_buffers", ddp_buffers},
          {"ddp_over_a_pipeline", ddp_over_a_pipeline}};
}

}  // namespace torchqrnn::testing
