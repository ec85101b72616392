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

}  // namespace torchqrnn::testing
