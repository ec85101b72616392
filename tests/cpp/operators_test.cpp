#include <random>

#include "ops/levels/call.h"
#include "ops/plain.h"
#include "reference.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

class Operators : public OnDevices {};

TEST_P(Operators, EqualTheLoopInEveryDtype) {
  for (const auto& [dtype, tolerance] : {std::pair(torch::kDouble, 1e-11),
                                         {torch::kFloat, 1e-5},
                                         {torch::kHalf, 0x1p-9},
                                         {torch::kBFloat16, 0x1p-6}}) {
    for (const std::int64_t units : {1, 7, 40}) {
      const auto source = [&](at::IntArrayRef shape) {
        return torch::rand(shape).to(device(), dtype).requires_grad_();
      };
      const at::Tensor f = source({37, 3, units});
      const at::Tensor x = source({3, 37, units}).transpose(0, 1);
      const at::Tensor gates = source({37, 3, 3 * units});
      const at::Tensor first = source({3, units});
      expect_same_with_gradients(forget_mult(f, x, first), loop_forget_mult(f, x, first),
                                 {f, x, first}, tolerance);
      expect_same_with_gradients(std::get<0>(ops::pool({}, gates, first, "fo", 0, false)),
                                 loop_fo_pooling(gates, first), {gates, first}, tolerance);
    }
  }
}

TEST_P(Operators, LongSequencesShareOutByTime) {
  const torch::NoGradGuard no_grad;
  const at::Tensor x = leaf({5000, 1, 9});
  for (const double largest : {1.0, 0.001}) {
    const at::Tensor f = torch::rand_like(x) * largest;
    expect_close(forget_mult(f, x, x[0]), loop_forget_mult(f, x, x[0]));
  }
}

// The modules leave large GEMMs to the BLAS on most processors, so this calls the kernel itself.
TEST(CpuGemm, SumsOfIntegersAreExactInEveryLayout) {
  for (const auto& [rows, columns, depth] :
       {std::array{1, 9, 35}, {7, 5, 3}, {50, 203, 530}, {401, 51, 67}, {197, 197, 1025}}) {
    for (int layout = 0; layout < 8; ++layout) {
      const auto integers = [&](int lines, int terms, bool transposed) {
        return transposed ? torch::randint(-8, 9, {terms, lines}, torch::kFloat).t()
                          : torch::randint(-8, 9, {lines, terms}, torch::kFloat);
      };
      const at::Tensor left = integers(rows, depth, (layout & 1) != 0);
      const at::Tensor right = integers(columns, depth, (layout & 2) != 0);
      const bool accumulates = (layout & 4) != 0;
      const at::Tensor bias = integers(1, columns, false);
      const at::Tensor output = integers(rows, columns, false);
      const at::Tensor expected =
          left.to(torch::kDouble).mm(right.to(torch::kDouble).t()) + (accumulates ? output : bias);
      kernels::cpu::instruction_set().gemm({ops::cpu_matrix(left), ops::cpu_matrix(right),
                                            ops::cpu_matrix(output), bias.data_ptr(), accumulates});
      EXPECT_TRUE(output.to(torch::kDouble).equal(expected)) << rows << " rows, layout " << layout;
    }
  }
}

// The kernel reads whole vectors. Under the sanitizer, this shows that it stays inside the weight.
TEST(CpuGemm, Int8SumsAreExact) {
  for (const auto& [rows, columns, depth] :
       {std::array{1, 9, 35}, {7, 5, 3}, {35, 203, 530}, {4, 8, 64}, {6, 8, 65}}) {
    // With these ends, a token's steps are 1.
    const at::Tensor left = torch::randint(-27, 101, {rows, depth}, torch::kFloat);
    left.select(1, 0).fill_(-27);
    left.select(1, -1).fill_(100);
    const at::Tensor right = torch::randint(-128, 128, {columns, depth}, torch::kChar);
    const at::Tensor coefficients =
        torch::stack({torch::ones(columns), right.sum(1), torch::arange(columns)});
    const at::Tensor output = torch::randint(-8, 9, {rows, columns}, torch::kFloat);
    const at::Tensor expected =
        left.to(torch::kDouble).mm(right.to(torch::kDouble).t()) + output + coefficients[2];
    kernels::cpu::instruction_set().int8_gemm({.left = ops::cpu_matrix(left),
                                               .right = ops::cpu_matrix(right),
                                               .output = ops::cpu_matrix(output),
                                               .accumulates = true,
                                               .coefficients = coefficients.data_ptr<float>()});
    EXPECT_TRUE(output.to(torch::kDouble).equal(expected)) << rows << " rows";
  }
}

/// Draws tensors that are usually as asked, and otherwise wrong in a size, the rank or the dtype.
class Spoiler {
 public:
  explicit Spoiler(at::Device device) : device_(device) {}

  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  bool flip() { return below(2) == 0; }

  at::Tensor tensor(std::vector<std::int64_t> shape, at::ScalarType dtype) {
    const std::int64_t fault = below(30);
    if (fault < 2) {
      shape[below(std::ssize(shape))] = below(4);
    } else if (fault == 2) {
      shape.pop_back();
    } else if (fault == 3) {
      dtype = dtype == torch::kDouble ? torch::kHalf : torch::kDouble;
    }
    // As lengths or tokens, many of these lie outside [0, T].
    return (torch::randn(shape) * 20).to(device_, dtype);
  }

  ops::OptionalTensor maybe(const std::vector<std::int64_t>& shape, at::ScalarType dtype) {
    return flip() ? ops::OptionalTensor(tensor(shape, dtype)) : std::nullopt;
  }

 private:
  at::Device device_;
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): tests repeat
};

// Under the sanitizers, this shows that whatever is not refused stays in bounds.
/// Makes calls of the scan, or of the operator pair, many of which are spoilt in some way.
void expect_refused_or_in_bounds(at::Device device, bool of_pair) {
  Spoiler draw(device);
  int refused = 0;
  int accepted = 0;
  const auto attempt = [&](const auto& call) {
    try {
      call();
      ++accepted;
    } catch (const c10::Error&) {
      ++refused;
    }
  };
  for (int trial = 0; trial < 750; ++trial) {
    const bool ragged = trial % 3 == 0;
    const std::int64_t steps = draw.below(40);
    const std::int64_t sequences = draw.below(4);
    const std::int64_t rows = ragged ? 1 : sequences;
    const std::int64_t units = draw.below(20);
    const std::int64_t width = 1 + draw.below(4);
    const at::ScalarType dtype = draw.flip() ? torch::kFloat : torch::kBFloat16;
    const ops::ScanOptions options{ops::rule_numbered(draw.below(8))};
    const bool pooling = options.rule.is_pooling;
    ops::SequenceLayout layout{.batch_first = !ragged && draw.flip(), .reverse = draw.flip()};
    const auto sequence = [&](std::int64_t features) {
      return layout.batch_first ? std::vector{rows, steps, features}
                                : std::vector{steps, rows, features};
    };
    if (ragged) {
      layout.tokens = draw.tensor({2, steps}, torch::kInt);
      layout.bounds = draw.tensor({sequences + 1}, torch::kInt);
    } else if (pooling) {
      layout.lengths = draw.maybe({sequences}, torch::kLong);
    }
    if (options.rule.takes_cuts && draw.flip()) {
      layout.resets = draw.tensor({sequence(1)[0], sequence(1)[1]}, torch::kFloat) > 20;
    }
    if (!of_pair) {
      ops::ScanInputs inputs{
          .x = draw.tensor(sequence(units * (pooling ? options.rule.gates : 1)), dtype),
          .cell = draw.maybe({sequences, units}, torch::kFloat)};
      if (pooling) {
        inputs.mask = draw.maybe(sequence(units), torch::kBool);
      } else {
        inputs.f = draw.tensor(sequence(units), dtype);
      }
      attempt([&] { ops::call_scan(layout, inputs, options, true); });
      attempt([&] {
        const std::int64_t size =
            kernels::ceil_div(steps, kernels::kCheckpointSteps) * rows * units;
        torch::jit::Stack stack{draw.tensor(sequence(units), dtype),
                                draw.maybe({1, sequences, units}, torch::kFloat),
                                draw.maybe({1, sequences, units}, dtype),
                                draw.tensor({size}, torch::kFloat),
                                inputs.x,
                                inputs.f,
                                inputs.cell,
                                inputs.mask,
                                options.rule.number,
                                false,
                                1.0,
                                layout.lengths,
                                layout.resets,
                                layout.tokens,
                                layout.bounds,
                                layout.batch_first,
                                layout.reverse};
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("torchqrnn::_sequence_scan_backward", "")
            .callBoxed(stack);
      });
      continue;
    }
    // The pair runs the window's kernels, in both passes. An empty call goes to ATen instead, which
    // answers a spoilt table of tokens with an assertion that ends the GPU's context.
    const at::Tensor input = draw.tensor(sequence(units), dtype);
    if (ragged && (input.numel() == 0 || units == 0)) {
      continue;
    }
    attempt([&] {
      const std::vector histories{draw.tensor({width - 1, sequences, units}, dtype)};
      const std::vector weights{torch::randn({6, width * units}, device).requires_grad_()};
      const std::int64_t reversed = layout.reverse ? 1 : 0;
      const std::vector<at::Tensor> results = ops::levels::forward(
          {.input = input.is_floating_point() ? input.requires_grad_() : input,
           .cells = {},
           .histories = width > 1 && draw.flip() ? histories : at::TensorList(),
           .weights = weights,
           .biases = {},
           .zoneout_masks = {},
           .dropout_masks = {},
           .kind = "fo",
           .windows = width,
           .reversed = reversed,
           .dtype = dtype,
           .plan = {},
           .layout = layout});
      results[0].sum().backward();
    });
  }
  EXPECT_GT(refused, of_pair ? 75 : 250);
  EXPECT_GT(accepted, of_pair ? 300 : 400);
}

TEST_P(Operators, TheScanRefusesOrStaysInBounds) {
  expect_refused_or_in_bounds(device(), /*of_pair=*/false);
}

TEST_P(Operators, ThePairRefusesOrStaysInBoundsWithProducts) {
  expect_refused_or_in_bounds(device(), /*of_pair=*/true);
}

ON_CPU_AND_CUDA(Operators);

}  // namespace
}  // namespace torchqrnn::testing
