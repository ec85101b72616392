#include "kernels/cuda/scan/launch_plan.h"

#include <algorithm>
#include <bit>
#include <random>
#include <set>

#include "ops/plain.h"
#include "reference.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

namespace gpu = kernels::cuda;
using kernels::Rules;
using Shape = std::array<std::int64_t, 3>;
constexpr int kH100Multiprocessors = 132;

/// Between them these reach every kind of plan, in both directions.
const std::vector<Shape> kPlanShapes{
    {3, 2, 8},      {3, 2, 7},      {70, 257, 512}, {70, 257, 511},  {600, 1, 8192},
    {300, 3, 2047}, {300, 9, 2047}, {300, 9, 2044}, {2500, 1, 512},  {2500, 1, 255},
    {9000, 1, 4},   {9000, 1, 1},   {100, 3, 21},   {520, 20, 4096}, {512, 8, 320}};

gpu::ScanPlan plan_for(const Shape& shape, gpu::ScanKind kind, int multiprocessors) {
  kernels::ScanArgs args;
  args.steps = shape[0];
  args.batch = shape[1];
  args.units = shape[2];
  args.spare = kind.rule.channels(args.units) - args.units;
  return gpu::plan_scan(args, kind, multiprocessors);
}

/// Vector or scalar accesses, times: one tile, a walked column, a chain, a chain that reaches.
std::pair<bool, int> kind_of(const gpu::ScanPlan& plan) {
  return {plan.access != gpu::Access::Scalar,
          plan.tiling.tiles == 1 ? 0 : 1 + std::min(plan.tiling.reach, 2)};
}

TEST(LaunchPlan, TheTestedShapesReachEveryKind) {
  const kernels::Rule pooling = Rules::of<kernels::FoPooling>();
  for (const auto& [rule, cuts] : {std::pair(Rules::of<kernels::ForgetMultRule>(), gpu::Cuts::None),
                                   {pooling, gpu::Cuts::None},
                                   {pooling, gpu::Cuts::Resets}}) {
    for (const bool backward : {false, true}) {
      std::set<std::pair<bool, int>> kinds;
      bool narrow = false;
      for (const Shape& shape : kPlanShapes) {
        const gpu::ScanPlan plan = plan_for(shape, {rule, 4, backward, cuts}, kH100Multiprocessors);
        kinds.insert(kind_of(plan));
        narrow = narrow || plan.access == gpu::Access::Narrow;
      }
      EXPECT_TRUE(narrow);
      EXPECT_EQ(kinds.size(), 8) << rule.name << " " << backward << " " << static_cast<int>(cuts);
    }
  }
}

TEST(LaunchPlan, EveryPlanMeetsTheKernelsNeeds) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const auto size = [&](unsigned bits) -> std::int64_t {
    return 1 + random() % (1U << random() % bits);
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const Shape shape{size(21) - 1, size(11), size(13)};
    gpu::ScanKind kind{Rules::all().at(random() % Rules::all().size()), 2 << random() % 3,
                       random() % 2 == 0, static_cast<gpu::Cuts>(random() % 3)};
    kind.sums_gates = kind.backward && kind.rule.is_pooling && random() % 2 == 0;
    // A rule that works on pairs fills up an odd width.
    const std::int64_t units = kind.rule.channels(shape[2]);
    const gpu::ScanPlan plan = plan_for(shape, kind, static_cast<int>(size(9)));
    const gpu::SegmentShape segment = gpu::segment_shape(kind, plan.access);
    const std::int64_t tile_steps = std::int64_t{plan.segments} * segment.steps;
    ASSERT_LE(plan.lanes * plan.segments, gpu::kMaxThreads);
    ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(plan.lanes)));
    ASSERT_EQ(plan.segments % gpu::kMinSegments, 0);
    ASSERT_LE(segment.width, gpu::kMinSegments);
    ASSERT_EQ(units % segment.width, 0);
    ASSERT_TRUE(!kind.backward || tile_steps % kernels::kCheckpointSteps == 0);
    ASSERT_GE(plan.tiling.tiles * tile_steps, shape[0]);
    ASSERT_GE(std::int64_t{plan.tiling.columns} * plan.lanes * segment.width, shape[1] * units);
    ASSERT_LE(plan.shared_bytes, 48 * 1024);
  }
}

class Plans : public OnDevices {};

TEST_P(Plans, EqualTheLoopAndRepeat) {
  for (const auto& [steps, batch, units] : kPlanShapes) {
    SCOPED_TRACE(c10::str(steps, " x ", batch, " x ", units));
    // The loop follows a few units, since channels are independent; the rest must only repeat.
    const at::Tensor picked =
        torch::linspace(0, units - 1, 24, at::TensorOptions(device())).to(torch::kLong);
    const at::Tensor first = torch::randn({batch, units}, device()).requires_grad_();
    // Small forget gates, so that a value must cross many tiles.
    at::Tensor gates = torch::randn({steps, batch, 3, units}, device());
    gates.select(2, 1).sub_(5);
    gates.requires_grad_();
    const at::Tensor resets = torch::rand({steps, batch}, device()) < 0.003;
    const auto run = [&] {
      return std::tuple(
          forget_mult(gates.select(2, 1).sigmoid(), gates.select(2, 0), first),
          std::get<0>(ops::pool({}, gates.flatten(2), first, "fo", 0, false)),
          std::get<0>(ops::pool({.resets = resets}, gates.flatten(2), first, "fo", 0, false)));
    };
    const auto results = run();
    const at::Tensor few = gates.index_select(3, picked).cpu();
    const at::Tensor few_first = first.index_select(1, picked).cpu();
    expect_same_with_gradients(
        std::tuple(std::get<0>(results).index_select(2, picked),
                   std::get<1>(results).index_select(2, picked),
                   std::get<2>(results).index_select(2, picked)),
        std::tuple(loop_forget_mult(few.select(2, 1).sigmoid(), few.select(2, 0), few_first),
                   loop_fo_pooling(few.flatten(2), few_first),
                   loop_fo_pooling(few.flatten(2), few_first, resets.cpu())),
        {gates, first}, 1e-5);
    const auto again = run();
    expect_close(again, results, 0);
    // One by one, since autograd adds up three gradients in any order.
    const std::vector<at::Tensor> second = all_tensors(again);
    for (std::size_t index = 0; index < second.size(); ++index) {
      expect_close(gradients(second[index], {gates}),
                   gradients(all_tensors(results)[index], {gates}), 0);
    }
  }
}

// Against the padded kernels, which the test above holds to the loop.
TEST_P(Plans, ARaggedBatchEqualsThePaddedOne) {
  for (const auto& [steps, batch, units] : kPlanShapes) {
    SCOPED_TRACE(c10::str(steps, " x ", batch, " x ", units));
    const at::Tensor lengths =
        torch::tensor({steps, steps / 3 + 1, std::int64_t{2}, std::int64_t{1}});
    const at::Tensor first = torch::randn({4, units}, device()).requires_grad_();
    at::Tensor gates = torch::randn({steps, 4, 3, units}, device());
    gates.select(2, 1).sub_(5);
    const at::Tensor padded = gates.requires_grad_().flatten(2);
    const auto pack = [&](const at::Tensor& tensor) {
      return torch::nn::utils::rnn::pack_padded_sequence(tensor, lengths);
    };
    const PackedSequence packed = pack(padded);
    const ops::Batch given{.data = packed.data(), .packing = ops::Packing{packed.batch_sizes()}};
    const ops::Arrangement arranged(given, 0);
    for (const bool reverse : {false, true}) {
      ops::SequenceLayout layout = arranged.layout();
      layout.reverse = reverse;
      const ops::ScanOptions options{ops::Rules::of<kernels::FoPooling>()};
      const ops::ScanOutputs actual =
          ops::scan(layout, {.x = arranged.input(), .cell = first}, options);
      const ops::ScanOutputs expected =
          ops::scan({.lengths = lengths.to(device()), .reverse = reverse},
                    {.x = padded, .cell = first}, options);
      expect_same_with_gradients(
          std::tuple(std::get<0>(actual).squeeze(1), std::get<1>(actual), std::get<2>(actual)),
          std::tuple(pack(std::get<0>(expected)), std::get<1>(expected), std::get<2>(expected)),
          {gates, first}, 1e-5);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, Plans, ::testing::Values(Devices{at::Device("cuda:0")}));

}  // namespace
}  // namespace torchqrnn::testing
