// A level's GEMMs through the back end's library: its gates, and the gradients of its input (dgrad)
// and of its weights (wgrad).
//
// A window can be read in two ways. Im2col writes it out, and one GEMM follows. But in a batch of
// whole sequences with time first, the tap at lag 1 is the input matrix itself, B rows earlier.
// Then each tap is a GEMM over shifted rows, and nothing is written out.
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

/// Below this many multiplications, a GEMM is over before the host has prepared a better one.
constexpr double kWorthPreparing = 1 << 30;

/// In forward, each shifted tap reads and writes the gates again. Only a GEMM this deep hides that.
constexpr std::int64_t kFeaturesWorthShifting = 1024;

/// A CPU gains by shifting as soon as the im2col buffer would leave its cache.
constexpr std::int64_t kCpuFeaturesWorthShifting = 64;
constexpr std::int64_t kCpuRowsWorthShifting = 512;

/// TF32 GEMMs are fastest with the summed dimension contiguous. Transposing an operand to get that
/// is a pass over it, which pays only if the other operand has this many rows.
constexpr std::int64_t kRowsWorthTransposing = 2048;
constexpr std::int64_t kGatesWorthTransposing = 1024;

std::int64_t tokens_of(const WindowedGemm& gemm) {
  return gemm.input.size(0) * gemm.input.size(1);
}

bool is_large(const WindowedGemm& gemm) {
  return static_cast<double>(tokens_of(gemm)) * static_cast<double>(gemm.weight.numel()) >=
         kWorthPreparing;
}

bool transposes_input(const WindowedGemm& gemm) {
  return gemm.tf32 && is_large(gemm) && gemm.weight.size(0) >= kGatesWorthTransposing;
}

/// Returns the length of wgrad's sum over this many rows. Transposed rows must be aligned.
std::int64_t summed_rows(const WindowedGemm& gemm, std::int64_t rows) {
  return transposes_input(gemm) ? kernels::ceil_div(rows, 4) * 4 : rows;
}

/// Shifted taps add up in their result, which in half precision is rounded after each. Two taps
/// round no more often than im2col does in backward.
bool sums_taps_well(const WindowedGemm& gemm) {
  return gemm.window <= 2 || gemm.input.element_size() > 2;
}

/// True if the GEMMs read the input where it lies, and false if they need im2col.
bool reads_input(const WindowedGemm& gemm, bool may_shift) {
  // On a GPU, a shift must keep the alignment of a transposed input.
  const bool pays = gemm.input.is_cuda() ? is_large(gemm) && gemm.input.size(1) % 4 == 0
                                         : tokens_of(gemm) >= kCpuRowsWorthShifting;
  return gemm.window == 1 || (may_shift && pays && gemm.layout.is_whole_and_time_first() &&
                              !gemm.history.defined() && gemm.input.size(0) >= 4 * gemm.window);
}

/// One GEMM: the rows of the gates and of the input that it pairs, and its columns of the weight.
struct Tap {
  std::int64_t first_gate_row;
  std::int64_t first_input_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

/// An im2col buffer counts as a single tap.
c10::SmallVector<Tap, 2> taps_of(const WindowedGemm& gemm, bool reads_input) {
  const std::int64_t columns = reads_input ? gemm.input.size(2) : gemm.weight.size(1);
  c10::SmallVector<Tap, 2> taps;
  for (std::int64_t lag = 0; lag < (reads_input ? gemm.window : 1); ++lag) {
    const std::int64_t shift = lag * gemm.input.size(1);
    const bool reverse = gemm.layout.reverse;
    taps.push_back({reverse ? 0 : shift, reverse ? shift : 0, tokens_of(gemm) - shift,
                    lag * columns, columns});
  }
  return taps;
}

/// Fills `windows` from `input` and `history`. In backward, it fills those two from `windows`.
void run_window(const WindowedGemm& gemm, const at::Tensor& input, const at::Tensor& history,
                const at::Tensor& windows, bool backward, bool accumulates = false) {
  const KernelLayout steps(gemm.layout, input);
  backend_of(input).window(
      {steps.sequences, gemm.window, strided(input, gemm.layout), strided(history, {}),
       strided(as_steps(windows, input), gemm.layout), accumulates ? 1 : 0},
      backward, input);
}

/// The buffer has zeros for the padding of a batch with lengths.
at::Tensor im2col(const WindowedGemm& gemm) {
  at::Tensor windows = allocate({tokens_of(gemm), gemm.weight.size(1)}, gemm.input);
  run_window(gemm, gemm.input, gemm.history, windows, /*backward=*/false);
  return windows;
}

}  // namespace

at::Tensor WindowedGemm::forward(at::Tensor gates) const {
  const std::int64_t deep = input.is_cuda() ? kFeaturesWorthShifting : kCpuFeaturesWorthShifting;
  const bool in_place = reads_input(*this, input.size(2) >= deep && sums_taps_well(*this));
  const at::Tensor source = in_place ? as_matrix(input) : im2col(*this);
  for (const Tap& tap : taps_of(*this, in_place)) {
    const bool accumulates = gates.defined();
    if (!accumulates) {
      gates = allocate({tap.rows, weight.size(0)}, input);
    }
    backend_of(input).gemm({subview(source, 0, tap.first_input_row, tap.rows),
                            subview(weight, 1, tap.first_column, tap.columns),
                            accumulates ? at::Tensor() : bias, tf32, accumulates},
                           subview(gates, 0, tap.first_gate_row, tap.rows));
  }
  return gates;
}

std::int64_t WindowedGemm::gate_grad_rows() const {
  return summed_rows(*this, tokens_of(*this));
}

bool WindowedGemm::weight_grad_reads_input() const {
  // A batch's padding may hold NaN, which its zero gradient would not cancel.
  return reads_input(*this, /*may_shift=*/true) && !layout.has_padding();
}

at::Tensor WindowedGemm::weight_grad(const at::Tensor& gate_grads, at::ScalarType dtype) const {
  const Backend& backend = backend_of(input);
  const bool in_place = weight_grad_reads_input();
  at::Tensor by_feature = in_place ? as_matrix(input) : im2col(*this);
  by_feature = transposes_input(*this) ? backend.transpose(by_feature, gate_grads.size(0))
                                       : transpose_view(by_feature);
  const at::Tensor by_gate = transpose_view(gate_grads);
  at::Tensor grad = allocate(weight.sizes(), weight, dtype);
  for (const Tap& tap : taps_of(*this, in_place)) {
    const std::int64_t rows = summed_rows(*this, tap.rows);
    backend.gemm({.left = subview(by_gate, 1, tap.first_gate_row, rows),
                  .right = subview(by_feature, 1, tap.first_input_row, rows),
                  .tf32 = tf32},
                 subview(grad, 1, tap.first_column, tap.columns));
  }
  return grad;
}

at::Tensor WindowedGemm::add_input_grad(const at::Tensor& gate_grads, at::Tensor& input_grad,
                                        at::ScalarType dtype) const {
  const Backend& backend = backend_of(input);
  const std::int64_t tokens = tokens_of(*this);
  const at::Tensor by_feature = tf32 && is_large(*this) && tokens >= kRowsWorthTransposing
                                    ? backend.transpose(weight, weight.size(0))
                                    : transpose_view(weight);
  const bool in_place = reads_input(*this, sums_taps_well(*this) || dtype == at::kFloat);
  bool accumulates = input_grad.defined();
  if (!accumulates) {
    input_grad = allocate({tokens, input.size(2)}, input, in_place ? dtype : input.scalar_type());
  }
  if (in_place) {
    for (const Tap& tap : taps_of(*this, in_place)) {
      backend.gemm({.left = subview(gate_grads, 0, tap.first_gate_row, tap.rows),
                    .right = subview(by_feature, 0, tap.first_column, tap.columns),
                    .tf32 = tf32,
                    .accumulates = std::exchange(accumulates, true)},
                   subview(input_grad, 0, tap.first_input_row, tap.rows));
    }
    return {};
  }
  const at::Tensor window_grads = allocate({tokens, weight.size(1)}, input);
  backend.gemm({subview(gate_grads, 0, 0, tokens), by_feature, {}, tf32}, window_grads);
  at::Tensor history_grad = history.defined() ? allocate(history.sizes(), history) : history;
  run_window(*this, as_steps(input_grad, input), history_grad, window_grads, /*backward=*/true,
             accumulates);
  return history_grad;
}

WindowedGemm LevelPass::input_gemm(int group) const {
  const int direction = group * level.group_size;
  return {level.layout_of(direction),
          level.window,
          operands.input,
          operands.histories[direction],
          operands.weights[group],
          operands.biases[group],
          level.tf32};
}

WindowedGemm LevelPass::cell_gemm(const Activations& activations, int direction) const {
  return {level.layout_of(direction),
          kCellTaps,
          activations.cells[direction],
          activations.first_cells[direction],
          operands.cell_weights[direction],
          at::Tensor(),
          level.tf32};
}

void Forward::add_cell_gemm(int direction, const at::Tensor& gates) const {
  cell_gemm(activations, direction).forward(level.gates_from(gates, direction, 1));
}

at::Tensor Backward::allocate_gate_grads(int group) const {
  const std::int64_t tokens = operands.tokens();
  const std::int64_t pitch = level.padded_gate_rows;
  const std::int64_t rows =
      std::max(input_gemm(group).gate_grad_rows(),
               level.has_two_stages() ? cell_gemm(activations, 0).gate_grad_rows() : 0);
  at::Tensor gate_grads = allocate({rows, level.group_gate_rows()}, operands.input);
  const Backend& backend = backend_of(gate_grads);
  for (int stage = 0; stage < level.kind->stages; ++stage) {
    const std::int64_t used = level.stage_offsets[stage] + level.rows_of(stage);
    const std::int64_t end = stage == 0 ? level.stage_offsets[1] : pitch;
    if (used < end) {
      backend.clear(
          strided_view(gate_grads, {tokens * level.group_size, end - used}, {pitch, 1}, used));
    }
  }
  if (tokens < rows) {
    backend.clear(subview(gate_grads, 0, tokens, rows - tokens));
  }
  return gate_grads;
}

at::Tensor Backward::find_cell_grads(int direction, const at::Tensor& gate_grads,
                                     const at::Tensor& output_grad) const {
  const WindowedGemm gemm = cell_gemm(activations, direction);
  const at::Tensor stage_grads = level.gates_from(gate_grads, direction, 1);
  at::Tensor padded;
  grads.first_cells[direction] =
      subview(gemm.add_input_grad(stage_grads, padded, level.dtype), 2, 0, level.units[0]);
  const at::Tensor cell_grads = subview(as_steps(padded, operands.input), 2, 0, level.units[0]);
  return level.kind->is_gru ? cell_grads.add_(level.output_part(output_grad, direction, 0))
                            : cell_grads;
}

void Backward::find_weight_grads(int group, const at::Tensor& gate_grads) const {
  const int first = group * level.group_size;
  const int end = first + level.group_size;
  for (int direction = first; wanted.weights[1] && direction < end; ++direction) {
    grads.weights[1][direction] = unpadded_weight_grad(
        level, direction, 1,
        cell_gemm(activations, direction)
            .weight_grad(level.gates_from(gate_grads, direction, 1), level.weight_grad_type));
  }
  if (wanted.weights[0]) {
    const at::Tensor of_group = input_gemm(group).weight_grad(gate_grads, level.weight_grad_type);
    for (int direction = first; direction < end; ++direction) {
      grads.weights[0][direction] = unpadded_weight_grad(level, direction, 0, of_group);
    }
  }
}

void Backward::add_input_grad(int group, const at::Tensor& gate_grads) const {
  if (wanted.input) {
    const at::Tensor history_grad =
        input_gemm(group).add_input_grad(gate_grads, grads.input, grads.input_type);
    const int first = group * level.group_size;
    grads.histories[first] = subview(history_grad, 2, 0, level.features);
  }
}

}  // namespace torchqrnn::ops::levels
