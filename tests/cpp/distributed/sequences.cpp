// SequenceParallel. The Python scenarios hold the code that both share against a float64 loop.
#include "../results.h"
#include "checks.h"

namespace torchqrnn::testing {
namespace {

using parallel::SequenceParallel;

/// `call(model, x, resets)` runs the module or its wrapper.
template <typename Holder, typename Call>
void require_equal_in_pieces(const ProcessGroup& group, at::Device device, Holder module,
                             const Call& call) {
  SequenceParallel wrapped(placed(module, device), group);
  const at::Tensor x = torch::randn({11, 3, 4}, torch::kDouble).to(device).requires_grad_();
  const at::Tensor resets = torch::rand({11, 3}) < 0.15;
  std::vector<std::int64_t> cuts{1, 1, 7};
  cuts.resize(group->getSize() - 1);
  const auto own = [&](const at::Tensor& whole) {
    return whole.tensor_split(cuts)[group->getRank()];
  };
  std::vector<at::Tensor> actual = all_tensors(call(wrapped, own(x), own(resets)));
  const std::vector<at::Tensor> expected = all_tensors(call(*module, x, resets));
  for (std::size_t index = 0; index < expected.size(); ++index) {
    require_close(actual[index], index == 0 ? own(expected[0]) : expected[index]);
  }

  actual.resize(group->getRank() == 0 ? actual.size() : 1);
  std::vector<at::Tensor> sources = module->parameters();
  sources.push_back(x);
  const std::vector<at::Tensor> grads = gradients(actual, sources);
  const std::vector<at::Tensor> wanted = gradients(expected, sources);
  for (std::size_t index = 0; index + 1 < sources.size(); ++index) {
    require_close(grads[index], wanted[index]);
  }
  require_close(own(grads.back()), own(wanted.back()));
}

void sequence_equals_one_process(const ProcessGroup& group, at::Device device) {
  torch::manual_seed(0);
  const at::Tensor lengths = torch::tensor({11, 0, 6});
  const at::Tensor cell = torch::randn({4, 3, 4}, torch::kDouble).to(device);
  const auto with = [&](const auto& state) {
    return [&lengths, state](auto& model, const at::Tensor& x, const at::Tensor& resets) {
      return parallel::detail::call(model, x, state, lengths, resets);
    };
  };
  require_equal_in_pieces(group, device, QRNNLayer(QRNNLayerOptions(4).reverse(true)),
                          with(cell[0]));
  require_equal_in_pieces(group, device,
                          QRNN(QRNNOptions(4, 4).num_layers(2).window(3).bidirectional(true)),
                          with(cell));
  require_equal_in_pieces(group, device, QRNN(QRNNOptions(4, 4).num_layers(4).window(2)),
                          with(QRNNState{cell, cell}));
  const QRNNLayer shared(QRNNLayerOptions(4).window(2));
  require_equal_in_pieces(
      group, device, QRNN(QRNNOptions(4, 4).layers({shared, shared, shared, shared})), with(cell));
  require_equal_in_pieces(group, device, QuasiLSTM(QuasiLSTMOptions(4, 4).num_layers(4)),
                          with(std::tuple(cell, cell)));
  for (const int stages : {1, 2}) {
    const auto options = DropInLSTMOptions(4, 4).num_layers(4).window(2).stages(stages);
    require_equal_in_pieces(group, device, DropInLSTM(options), with(std::tuple(cell, cell, cell)));
  }
}

void sequence_disagreements(const ProcessGroup& group, at::Device device) {
  SequenceParallel wrapped(placed(QRNN(4, 4), device), group);
  const auto ones = [&](std::int64_t batch, std::int64_t features) {
    return torch::ones({3, batch, features}, at::device(device).dtype(torch::kDouble));
  };
  const int odd = group->getRank() == 1 ? 1 : 0;
  require_failure([&] { wrapped(ones(2 + odd, 4)); }, "rank 1 has 'a batch of 3'");
  require_failure([&] { wrapped(ones(2, 4 + odd)); }, "must have 4 features");
  require_failure([&] { return SequenceParallel(placed(QRNN(4, 4 + odd), device), group); },
                  "same model on every rank");
}

void sequence_rank_1_dies(const ProcessGroup& group, at::Device /*device*/) {
  SequenceParallel wrapped(QRNN(4, 4), group);
  const at::Tensor output = std::get<0>(wrapped(torch::ones({3, 2, 4})));
  if (group->getRank() == 1) {
    std::_Exit(0);
  }
  require_failure([&] { output.sum().backward(); }, "gloo");
}

/// Four ranks: two halves of the batch by two halves of time.
void ddp_over_sequences(const ProcessGroup& group, at::Device device) {
  const auto subgroup = [&](std::vector<int> ranks) {
    return parallel::init_process_group(
        parallel::ProcessGroupOptions(device).backend("gloo").ranks(std::move(ranks)));
  };
  const int rank = group->getRank();
  require_failure([&] { subgroup({rank, 4}); }, "ranks must be distinct, lie in [0, 4)");
  const ProcessGroup time = subgroup({rank / 2 * 2, rank / 2 * 2 + 1});
  const ProcessGroup data = subgroup({rank % 2 + 2, rank % 2});
  const auto build = [&](std::uint64_t seed) {
    torch::manual_seed(seed);
    return placed(QuasiLSTM(QuasiLSTMOptions(4, 4).num_layers(2).window(2).bidirectional(true)),
                  device);
  };
  DistributedDataParallel wrapped(
      std::make_shared<SequenceParallel<QuasiLSTMImpl>>(build(rank), time), data);
  QuasiLSTM alone = build(2);
  for (const at::Tensor& x : torch::randn({3, 12, 4, 4}, torch::kDouble).to(device).unbind()) {
    descend(*alone, mean_loss(alone(x)));
    descend(*wrapped.module, mean_loss(wrapped(own_piece(own_piece(x, 1, data), 0, time))) / 2);
    save_and_resume(wrapped.module);
  }
  require_same_weights(*wrapped.module, *alone);
}

}  // namespace

Scenarios sequence_scenarios() {
  return {{"sequence_equals_one_process", sequence_equals_one_process},
          {"sequence_disagreements", sequence_disagreements},
          {"sequence_rank_1_dies", sequence_rank_1_dies},
          {"ddp_over_sequences", ddp_over_sequences}};
}

}  // namespace torchqrnn::testing
