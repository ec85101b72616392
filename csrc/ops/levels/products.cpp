#include "ops/levels/products.h"

#include "ops/levels/operands.h"
#include "ops/window/window.h"

namespace torchqrnn::ops::levels {
namespace {

/// Below this many multiplications a product is over before the host has prepared a better one.
constexpr double kWorthPreparing = 1 << 30;

/// Shifting the input adds each later tap to the gates, which only a product this deep hides.
constexpr std::int64_t kFeaturesWorthShifting = 1024;

/// A CPU gains once the windows would leave its cache.
constexpr std::int64_t kCpuFeaturesWorthShifting = 64;
constexpr std::int64_t kCpuRowsWorthShifting = 512;

/// Transposing an operand is a pass over it, which only so many of the other's rows repay.
constexpr std::int64_t kRowsWorthTransposing = 2048;
constexpr std::int64_t kGatesWorthTransposing = 1024;

/// Shifted taps add up in their result, which in half precision is rounded after each. Two taps
/// round no more often than written-out windows do in backward.
bool sums_taps_well(const Level& level) {
  return level.window <= 2 || c10::elementSize(level.dtype) > 2;
}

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
  Taps(const Level& level, int group, bool may_shift = true)
      : level_(level), direction_(group * level.group_size) {
    const std::int64_t rows = level.rows();
    const std::int64_t batch = level.input.size(1);
    is_large_ = level.input.is_cuda() &&
                static_cast<double>(rows) * static_cast<double>(level.weights[group].numel()) >=
                    kWorthPreparing;
    // A shift must keep a transposed input's alignment.
    const bool pays =
        level.input.is_cuda() ? is_large_ && batch % 4 == 0 : rows >= kCpuRowsWorthShifting;
    const bool shifts = may_shift && pays && level.layout.is_whole_and_time_first() &&
                        !level.histories[direction_].defined() &&
                        level.input.size(0) >= 4 * level.window;
    reads_input_ = level.window == 1 || shifts;
    if (!reads_input_) {
      all.push_back({0, 0, rows, 0, level.window * level.padded_features});
      return;
    }
    const bool reverse = level.reverse[direction_];
    for (std::int64_t lag = 0; lag < level.window; ++lag) {
      const std::int64_t shift = lag * batch;
      all.push_back({reverse ? 0 : shift, reverse ? shift : 0, rows - shift,
                     lag * level.padded_features, level.padded_features});
    }
  }

  c10::SmallVector<Tap, 2> all;

  bool reads_input() const { return reads_input_; }
  int direction() const { return direction_; }

  /// TF32 products are fastest with the summed dimension contiguous, and of an aligned length.
  bool transposes_weight() const {
    return is_large_ && level_.tf32 && level_.rows() >= kRowsWorthTransposing;
  }
  bool transposes_input() const {
    return is_large_ && level_.tf32 &&
           level_.group_size * level_.gate_rows >= kGatesWorthTransposing;
  }
  std::int64_t summed_rows(std::int64_t rows) const {
    return transposes_input() ? kernels::ceil_div(rows, 4) * 4 : rows;
  }

  /// The matrix that the taps read.
  at::Tensor source(bool needs_clean_padding) const {
    if (reads_input_ && !(needs_clean_padding && level_.layout.has_padding())) {
      return matrix_of(level_.input);
    }
    at::Tensor windows =
        allocate({level_.rows(), level_.window * level_.padded_features}, level_.input);
    run_window({level_.input, level_.histories[direction_], steps_of(windows, level_.input)},
               /*backward=*/false);
    return windows;
  }

  void run_window(const WindowTensors& tensors, bool backward) const {
    launch_window(level_.layout_of(direction_), tensors, level_.window, backward);
  }

 private:
  const Level& level_;
  int direction_;
  bool is_large_;
  bool reads_input_;
};

void add_input_grad(const Level& level, const Taps& taps, const at::Tensor& weight,
                    const at::Tensor& gate_grads, Grads& grads) {
  const Backend& backend = backend_of(weight);
  const at::Tensor by_feature =
      taps.transposes_weight() ? backend.transposed(weight, weight.size(0)) : turned(weight);
  if (taps.reads_input()) {
    for (const Tap& tap : taps.all) {
      const Product product{part(gate_grads, 0, tap.first_gate_row, tap.rows),
                            part(by_feature, 0, tap.first_column, tap.columns),
                            {},
                            level.tf32,
                            grads.input.defined()};
      at::Tensor rows =
          product.accumulates ? part(grads.input, 0, tap.first_input_row, tap.rows) : at::Tensor();
      backend.multiply(product, product.accumulates ? rows : grads.input, grads.input_type);
    }
    return;
  }
  at::Tensor windows;
  backend.multiply({part(gate_grads, 0, 0, level.rows()), by_feature, {}, level.tf32}, windows,
                   level.dtype);
  const at::Tensor& history = level.histories[taps.direction()];
  const at::Tensor history_grad = history.defined() ? allocate(history.sizes(), history) : history;
  const bool accumulates = grads.input.defined();
  if (!accumulates) {
    grads.input = allocate({level.rows(), level.padded_features}, windows);
  }
  taps.run_window({steps_of(grads.input, level.input), history_grad, steps_of(windows, level.input),
                   accumulates},
                  /*backward=*/true);
  grads.histories[taps.direction()] = without_padding(level, history_grad);
}

void set_weight_grads(const Level& level, const Taps& taps, const at::Tensor& gate_grads,
                      Grads& grads) {
  const Backend& backend = backend_of(gate_grads);
  // Padding may hold NaN, which its zero gradient would not cancel.
  at::Tensor by_feature = taps.source(/*needs_clean_padding=*/true);
  by_feature = taps.transposes_input() ? backend.transposed(by_feature, gate_grads.size(0))
                                       : turned(by_feature);
  const at::Tensor by_gate = turned(gate_grads);
  at::Tensor all;
  if (taps.all.size() > 1) {
    all = allocate({by_gate.size(0), level.window * level.padded_features}, by_gate,
                   level.weight_grad_type);
  }
  for (const Tap& tap : taps.all) {
    const std::int64_t rows = taps.summed_rows(tap.rows);
    at::Tensor columns = all.defined() ? part(all, 1, tap.first_column, tap.columns) : all;
    backend.multiply({part(by_gate, 1, tap.first_gate_row, rows),
                      part(by_feature, 1, tap.first_input_row, rows),
                      {},
                      level.tf32},
                     all.defined() ? columns : all, level.weight_grad_type);
  }
  for (int direction = taps.direction(); direction < taps.direction() + level.group_size;
       ++direction) {
    grads.weights[0][direction] = own_weight(level, direction, all);
  }
}

/// Adds to the gates, or makes them if they are undefined.
at::Tensor multiply_taps(const Level& level, int group, at::Tensor gates) {
  const std::int64_t deep =
      level.input.is_cuda() ? kFeaturesWorthShifting : kCpuFeaturesWorthShifting;
  const Taps taps(level, group, level.features >= deep && sums_taps_well(level));
  const at::Tensor source = taps.source(/*needs_clean_padding=*/false);
  for (const Tap& tap : taps.all) {
    const bool first = !gates.defined();
    at::Tensor rows = first ? gates : part(gates, 0, tap.first_gate_row, tap.rows);
    backend_of(source).multiply({part(source, 0, tap.first_input_row, tap.rows),
                                 part(level.weights[group], 1, tap.first_column, tap.columns),
                                 first ? level.biases[group] : at::Tensor(), level.tf32, !first},
                                first ? gates : rows, level.dtype);
  }
  return gates;
}

at::Tensor second_stage_of(const Level& level, int direction, const at::Tensor& gates) {
  return part(gates, 1, level.first_gate(direction, 1), level.cells[direction].weight.size(0));
}

}  // namespace

at::Tensor group_gates(const Level& level, int group) {
  return multiply_taps(level, group, {});
}

void add_cell_gates(const Level& level, int direction, const at::Tensor& gates) {
  multiply_taps(level.over_cells(direction), 0, second_stage_of(level, direction, gates));
}

at::Tensor cell_grads(const Level& level, int direction, const at::Tensor& gate_grads,
                      const Wanted& wanted, Grads& grads) {
  const Level cells = level.over_cells(direction);
  Grads own{level.dtype};
  add_product_grads(cells, 0, second_stage_of(level, direction, gate_grads),
                    {.input = true, .weights = {wanted.weights[1]}}, own);
  grads.weights[1][direction] = std::move(own.weights[0][0]);
  grads.first_cells[direction] = std::move(own.histories[0]);
  return without_padding(cells, steps_of(own.input, level.input));
}

at::Tensor allocate_gate_grads(const Level& level, int group) {
  const std::int64_t rows = level.rows();
  const std::int64_t pitch = level.padded_gate_rows;
  std::int64_t summed_rows = Taps(level, group).summed_rows(rows);
  if (level.has_two_stages()) {
    summed_rows = std::max(summed_rows, Taps(level.over_cells(0), 0).summed_rows(rows));
  }
  at::Tensor grads = allocate({summed_rows, level.group_size * pitch}, level.input);
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    const std::int64_t used = level.stages[stage].first_gate + level.rows_of(stage);
    const std::int64_t end = stage < level.last_stage() ? level.stages[1].first_gate : pitch;
    if (used < end) {
      backend_of(grads).clear(
          restrided(grads, {rows * level.group_size, end - used}, {pitch, 1}, used));
    }
  }
  if (rows < summed_rows) {
    backend_of(grads).clear(part(grads, 0, rows, summed_rows - rows));
  }
  return grads;
}

void add_product_grads(const Level& level, int group, const at::Tensor& gate_grads,
                       const Wanted& wanted, Grads& grads) {
  if (wanted.weights[0]) {
    set_weight_grads(level, Taps(level, group), gate_grads, grads);
  }
  if (wanted.input) {
    const Taps taps(level, group, sums_taps_well(level) || grads.input_type == at::kFloat);
    add_input_grad(level, taps, level.weights[group], gate_grads, grads);
  }
}

}  // namespace torchqrnn::ops::levels
