#include "ops/direct/products.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/window/window.h"

namespace torchqrnn::ops::direct {
namespace {

/// Below this many multiplications a product is over before the host has prepared a better one.
constexpr double kWorthPreparing = 1 << 30;

/// The rows of the gates and of the input that one tap pairs, and its columns of the weight.
struct Tap {
  std::int64_t first_gate_row;
  std::int64_t first_input_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

/// How a group's products read their windows. In whole rows with time first, a tap is the input
/// itself, some rows earlier. Otherwise the windows are written out, and are a single tap.
class Taps {
 public:
  Taps(const Operands& operands, int group) : operands_(operands), direction_(group * operands.group_size) {
    const Level& level = operands.level;
    const SequenceLayout& layout = level.layout;
    const std::int64_t rows = operands.rows();
    const std::int64_t batch = operands.input.size(1);
    is_large_ = operands.backend.alignment > 1 &&
                static_cast<double>(rows) * static_cast<double>(operands.weights[group].numel()) >= kWorthPreparing;
    // A shift must keep a transposed input's alignment.
    const bool shifts = is_large_ && !layout.batch_first && !layout.is_ragged() && !layout.has_padding() &&
                        !layout.has_resets() && !level.histories[direction_].defined() &&
                        batch % 4 == 0 && operands.input.size(0) >= 4 * level.window();
    reads_input_ = level.window() == 1 || shifts;
    if (!reads_input_) {
      all.push_back({0, 0, rows, 0, level.window() * operands.features});
      return;
    }
    const bool reverse = level.layers[direction_].reverse;
    for (std::int64_t lag = 0; lag < level.window(); ++lag) {
      const std::int64_t shift = lag * batch;
      all.push_back({reverse ? 0 : shift, reverse ? shift : 0, rows - shift, lag * operands.features, operands.features});
    }
  }

  c10::SmallVector<Tap, 2> all;

  bool reads_input() const { return reads_input_; }
  int direction() const { return direction_; }

  /// TF32 products are fastest with the summed dimension contiguous.
  bool repays_transposing() const { return is_large_ && operands_.level.tf32; }

  /// The matrix that the taps read.
  at::Tensor source(bool needs_clean_padding) const {
    const Level& level = operands_.level;
    if (reads_input_ && !(needs_clean_padding && level.layout.has_padding())) {
      return as_rows(operands_.input);
    }
    return as_rows(window(level.layout_of(direction_), operands_.input, if_defined(operands_.histories[direction_]), level.window()));
  }

 private:
  const Operands& operands_;
  int direction_;
  bool is_large_;
  bool reads_input_;
};

void add_input_grad(const Operands& operands, const Taps& taps, const at::Tensor& weight,
                    const at::Tensor& gate_grads, Grads& grads) {
  const Level& level = operands.level;
  const Backend& backend = operands.backend;
  const bool transposes = taps.repays_transposing() && operands.rows() >= 2 * weight.size(1);
  const at::Tensor by_feature = (transposes ? backend.by_columns(weight) : weight).t();
  if (taps.reads_input()) {
    for (const Tap& tap : taps.all) {
      const Product product{part(gate_grads, 0, tap.first_gate_row, tap.rows), part(by_feature, 0, tap.first_column, tap.columns), {}, level.tf32, grads.input.defined()};
      at::Tensor rows = product.accumulates ? part(grads.input, 0, tap.first_input_row, tap.rows) : at::Tensor();
      backend.multiply(product, product.accumulates ? rows : grads.input, grads.input_type);
    }
    return;
  }
  at::Tensor windows;
  backend.multiply({gate_grads, by_feature, {}, level.tf32}, windows, grads.input_type);
  const bool has_history = level.histories[taps.direction()].defined();
  const auto [input, history] = window_backward(level.layout_of(taps.direction()), windows.view({operands.input.size(0), operands.input.size(1), -1}), has_history, level.window());
  grads.input = grads.input.defined() ? grads.input.add_(as_rows(input)) : as_rows(input);
  if (has_history) {
    grads.histories[taps.direction()] = part(history, 2, 0, level.features());
  }
}

/// In the shape of the parameter.
at::Tensor without_padding(const Operands& operands, const at::Tensor& padded) {
  const Level& level = operands.level;
  if (operands.features == level.features()) {
    return padded;
  }
  const std::array sizes{level.gate_rows(), level.window(), level.features()};
  at::Tensor grad = at::empty(level.layers[0].weight.sizes(), padded.options());
  operands.backend.copy(Copy{padded.as_strided(sizes, {padded.stride(0), operands.features, 1}), grad.view(sizes)});
  return grad;
}

void set_weight_grads(const Operands& operands, const Taps& taps, const at::Tensor& gate_grads, Grads& grads) {
  const Level& level = operands.level;
  // Padding may hold NaN, which its zero gradient would not cancel.
  at::Tensor source = taps.source(/*needs_clean_padding=*/true);
  if (taps.repays_transposing()) {
    source = operands.backend.by_columns(source);
  }
  const at::ScalarType own_type = level.layers[taps.direction()].weight.scalar_type();
  const at::ScalarType dtype = own_type == level.dtype ? own_type : at::toOpMathType(level.dtype);
  at::Tensor all;
  if (taps.all.size() > 1) {
    all = at::empty({gate_grads.size(1), level.window() * operands.features}, source.options().dtype(dtype));
  }
  for (const Tap& tap : taps.all) {
    at::Tensor columns = all.defined() ? part(all, 1, tap.first_column, tap.columns) : all;
    operands.backend.multiply({part(gate_grads, 0, tap.first_gate_row, tap.rows).t(), part(source, 0, tap.first_input_row, tap.rows).t(), {}, level.tf32}, all.defined() ? columns : all, dtype);
  }
  for (int direction = taps.direction(); direction < taps.direction() + operands.group_size; ++direction) {
    grads.weights[direction] = without_padding(operands, part(all, 0, operands.first_gate(direction), level.gate_rows()));
  }
}

}  // namespace

at::Tensor group_gates(const Operands& operands, int group) {
  const Taps taps(operands, group);
  const at::Tensor source = taps.source(/*needs_clean_padding=*/false);
  at::Tensor gates;
  for (const Tap& tap : taps.all) {
    const bool first = !gates.defined();
    at::Tensor rows = first ? gates : part(gates, 0, tap.first_gate_row, tap.rows);
    operands.backend.multiply({part(source, 0, tap.first_input_row, tap.rows), part(operands.weights[group], 1, tap.first_column, tap.columns),
                               first ? operands.biases[group] : at::Tensor(), operands.level.tf32, !first},
                              first ? gates : rows, operands.level.dtype);
  }
  return gates;
}

void add_product_grads(const Operands& operands, int group, const at::Tensor& gate_grads, const Wanted& wanted, Grads& grads) {
  const Taps taps(operands, group);
  if (wanted.weights) {
    set_weight_grads(operands, taps, gate_grads, grads);
  }
  if (wanted.input) {
    add_input_grad(operands, taps, operands.weights[group], gate_grads, grads);
  }
}

}  // namespace torchqrnn::ops::direct
