// The mathematics as plain float64 loops, sharing no code with the library.
#pragma once

#include <torch/types.h>

#include <vector>

namespace torchqrnn::testing {

inline at::Tensor loop_forget_mult(const at::Tensor& f, const at::Tensor& x,
                                   const at::Tensor& first, const at::Tensor& resets = {}) {
  const std::vector<at::Tensor> shares = f.to(torch::kDouble).unbind();
  const std::vector<at::Tensor> values = x.to(torch::kDouble).unbind();
  at::Tensor cell = first.to(torch::kDouble);
  std::vector<at::Tensor> cells;
  cells.reserve(shares.size());
  for (std::size_t t = 0; t < shares.size(); ++t) {
    if (resets.defined()) {
      cell = cell.masked_fill(resets[static_cast<std::int64_t>(t)].unsqueeze(1), 0);
    }
    cell = shares[t] * values[t] + (1 - shares[t]) * cell;
    cells.push_back(cell);
  }
  return torch::stack(cells);
}

inline at::Tensor loop_fo_pooling(const at::Tensor& gates, const at::Tensor& first,
                                  const at::Tensor& resets = {}) {
  const std::vector<at::Tensor> parts = gates.to(torch::kDouble).chunk(3, 2);
  return parts[2].sigmoid() * loop_forget_mult(parts[1].sigmoid(), parts[0].tanh(), first, resets);
}

/// One layer of DropInLSTM with two stages and a window of 1, from (B, ·) states. Returns the
/// output and c.
inline std::vector<at::Tensor> loop_two_stages(const at::Tensor& x,
                                               const std::vector<at::Tensor>& parameters,
                                               at::Tensor h, at::Tensor c) {
  const auto advance = [](const at::Tensor& gates, const at::Tensor& cell) {
    const std::vector<at::Tensor> parts = gates.chunk(2, 1);
    return parts[1].sigmoid() * cell + (1 - parts[1].sigmoid()) * parts[0].tanh();
  };
  const std::int64_t rows = 2 * c.size(1);
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& step : x.unbind()) {
    const at::Tensor gates = step.mm(parameters[0].t()) + parameters[2] + parameters[3];
    const at::Tensor before = std::exchange(c, advance(gates.slice(1, 0, rows), c));
    h = advance(gates.slice(1, rows) + torch::cat({c, before}, 1).mm(parameters[1].t()), h);
    outputs.push_back(h);
  }
  return {torch::stack(outputs), c};
}

}  // namespace torchqrnn::testing
