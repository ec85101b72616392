// The fused CPU layer: window, GEMMs and scans over blocks of tokens that stay in the cache.
//
// For each block we gather its tokens' windows, multiply them by the weight, and scan the gates. A
// second stage does the same with the first one's cells. Only the outputs go back to memory.
//
// A block of whole sequences is a rectangle: with 192 tokens to a block, 32 sequences go 6 steps at
// a time. Any other batch is read as one long row with the sequences end to end, so padding is
// never multiplied. Take sequences of 300, 50 and 100 steps. The first block has 192 steps of
// sequence 0. The second has its other 108, all of sequence 1, and 34 steps of sequence 2. The scan
// gets each such block as a small ragged batch.
//
// Where the sequences can be shared out evenly, each thread runs its own blocks, and the threads
// meet only at the end. Otherwise they share each block's GEMMs and scans.
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <span>

#include "kernels/cpu/element.h"
#include "kernels/cpu/kernels.h"

namespace torchqrnn::kernels::cpu {
namespace {

/// The weights are read once for each block. This many tokens hide that, even from main memory.
constexpr std::int64_t kBlockTokens = 192;

/// A library copies the weights at every call, which takes more tokens to hide.
constexpr std::int64_t kLibraryBlockTokens = 1024;

std::int64_t length_of(const LayerArgs& args, std::int64_t sequence) {
  const Span span = args.span(sequence);
  return std::max<std::int64_t>(span.end - span.begin, 0);
}

/// For each stage, optional.
using PackedWeights = std::array<c10::DataPtr, 2>;

/// Runs some sequences of a layer, one block after another.
template <typename T>
class BlockRunner {
 public:
  BlockRunner(const LayerArgs& args, const PackedWeights& packed_weights, Element element,
              std::int64_t capacity)
      : args_(args), packed_weights_(packed_weights), element_(element), capacity_(capacity) {
    const LayerStage& first = args.stages[0];
    const LayerStage& last = args.stages[args.stage_count - 1];
    std::int64_t size = 0;
    const std::array matrices{&bias_, &windows_, &gates_, &cells_, &outputs_};
    const std::array widths{first.weight.rows, first.weight.columns, first.weight.rows,
                            args.stages[1].weight.columns, last.units};
    for (std::size_t index = 0; index < matrices.size(); ++index) {
      // An odd number of cache lines keeps the rows from competing for the same sets of the cache.
      constexpr std::int64_t kLine = 64 / sizeof(T);
      const std::int64_t pitch = (ceil_div(widths[index], kLine) | 1) * kLine;
      *matrices[index] = {nullptr, index == 0 ? 1 : capacity, widths[index], pitch};
      size += matrices[index]->rows * pitch;
    }
    memory_ = c10::GetCPUAllocator()->allocate(size * sizeof(T));
    T* next = static_cast<T*>(memory_.get());
    for (Matrix* matrix : matrices) {
      matrix->data = std::exchange(next, next + matrix->rows * matrix->row_stride);
    }
    for (std::int64_t row = 0; row < bias_.columns; ++row) {
      *bias_.at<T>(0, row) = T(args.biases[0].at<T, Cell>(row) + args.biases[1].at<T, Cell>(row));
    }
  }

  void run(std::int64_t first_sequence, std::int64_t end_sequence) {
    for (std::int64_t sequence = first_sequence; sequence < end_sequence; ++sequence) {
      start_sequence(sequence);
    }
    if (args_.lengths == nullptr && !args_.has_cuts()) {
      run_rectangles(first_sequence, end_sequence);
    } else {
      run_end_to_end(first_sequence, end_sequence);
    }
  }

 private:
  using Cell = at::opmath_type<T>;

  bool is_rectangle() const { return bounds_.empty(); }

  void run_rectangles(std::int64_t first_sequence, std::int64_t end_sequence) {
    const std::int64_t count = end_sequence - first_sequence;
    const std::int64_t widest = ceil_div(count, ceil_div(count, capacity_));
    for (first_sequence_ = first_sequence; first_sequence_ < end_sequence;
         first_sequence_ += widest) {
      rows_per_step_ = std::min(widest, end_sequence - first_sequence_);
      const std::int64_t steps = capacity_ / rows_per_step_;
      for (std::int64_t first_step = 0; first_step < args_.steps; first_step += steps) {
        tokens_.clear();
        for (std::int64_t t = first_step; t < std::min(first_step + steps, args_.steps); ++t) {
          for (std::int64_t b = first_sequence_; b < first_sequence_ + rows_per_step_; ++b) {
            tokens_.push_back({t, b, b, 0, args_.width});
          }
        }
        run_block();
      }
    }
  }

  void run_end_to_end(std::int64_t first_sequence, std::int64_t end_sequence) {
    const auto end_span = [&] { bounds_.push_back(static_cast<std::int32_t>(tokens_.size())); };
    start_ragged_block(first_sequence);
    for (std::int64_t sequence = first_sequence; sequence < end_sequence; ++sequence) {
      const Span span = args_.span(sequence);
      const std::int64_t b = args_.is_ragged() ? 0 : sequence;
      for (std::int64_t t = span.begin; t < span.end; ++t) {
        if (std::ssize(tokens_) == capacity_) {
          // The scan would take an empty start of a sequence for one that has no steps at all.
          if (t > span.begin) {
            end_span();
          }
          run_block();
          start_ragged_block(sequence);
        }
        places_.push_back(static_cast<std::int32_t>(tokens_.size()));
        tokens_.push_back(args_.window_at(t, b, sequence));
        resets_.push_back(args_.is_reset(span, t, b) ? 1 : 0);
      }
      end_span();
    }
    run_block();
  }

  Cell* cells_of(const LayerStage& stage, std::int64_t sequence) const {
    return static_cast<Cell*>(stage.last_cells) + sequence * stage.units;
  }

  /// Each block's scan reads its first cells from where the block before it left its last.
  void start_sequence(std::int64_t sequence) const {
    const Span span = args_.span(sequence);
    for (const LayerStage& stage : std::span(args_.stages, args_.stage_count)) {
      if (stage.first_cells != nullptr) {
        std::copy_n(static_cast<const Cell*>(stage.first_cells) + sequence * stage.units,
                    stage.units, cells_of(stage, sequence));
      } else {
        std::fill_n(cells_of(stage, sequence), stage.units, Cell(0));
      }
      const bool has_padding = !args_.is_ragged() && length_of(args_, sequence) < args_.steps;
      for (std::int64_t t = 0; has_padding && stage.output.data != nullptr && t < args_.steps;
           ++t) {
        if (!span.holds(t)) {
          std::fill_n(stage.output.at<T>(t, sequence, 0), stage.units, T(0));
        }
      }
    }
  }

  void start_ragged_block(std::int64_t first_sequence) {
    first_sequence_ = first_sequence;
    tokens_.clear();
    places_.clear();
    resets_.clear();
    bounds_.assign(1, 0);
  }

  template <typename Function>
  void for_each_token(std::int64_t elements, const Function& function) const {
    constexpr std::int64_t kElementsPerTask = 32768;
    at::parallel_for(0, std::ssize(tokens_), ceil_div(kElementsPerTask, elements),
                     [&](std::int64_t begin, std::int64_t end) {
                       for (std::int64_t row = begin; row < end; ++row) {
                         function(row, tokens_[row]);
                       }
                     });
  }

  void run_block() {
    const LayerStage& first = args_.stages[0];
    const LayerStage& second = args_.stages[1];
    for_each_token(windows_.columns, [&](std::int64_t row, const WindowArgs::Window& window) {
      for (std::int64_t lag = 0; lag < args_.width; ++lag) {
        copy_or_clear(args_.source<T>(window, lag).data, args_.units,
                      windows_.at<T>(row, lag * args_.units));
      }
    });
    multiply({windows_, first.weight, gates_, bias_.data, false, packed_weights_[0].get(),
              first.coefficients});
    if (args_.stage_count == 1) {
      return scan(first, gates_, /*feeds_cells=*/false);
    }

    // A row of `cells_` is [c_t, c_{t-1}]. For a sequence's first token in the block, c_{t-1} is
    // the cell that enters the scan, which is about to overwrite it.
    const auto opens_block = [&](std::int64_t row) {
      return row < rows_per_step_ ||
             tokens_[row - rows_per_step_].sequence != tokens_[row].sequence;
    };
    for (std::int64_t row = 0; row < std::ssize(tokens_); ++row) {
      if (opens_block(row)) {
        std::copy_n(cells_of(first, tokens_[row].sequence), first.units,
                    cells_.at<T>(row, first.units));
      }
    }
    scan(first, gates_, /*feeds_cells=*/true);
    for_each_token(first.units, [&](std::int64_t row, const WindowArgs::Window& /*window*/) {
      T* before = cells_.at<T>(row, first.units);
      if (!is_rectangle() && resets_[row] != 0) {
        std::fill_n(before, first.units, T(0));
      } else if (!opens_block(row)) {
        std::copy_n(cells_.at<T>(row - rows_per_step_, 0), first.units, before);
      }
    });
    const Matrix second_gates =
        gates_.part<T>(0, capacity_, gates_.columns - second.weight.rows, second.weight.rows);
    multiply({cells_, second.weight, second_gates, nullptr, true, packed_weights_[1].get(),
              second.coefficients});
    scan(second, second_gates, /*feeds_cells=*/false);
  }

  static void copy_or_clear(const void* source, std::int64_t count, T* target) {
    source != nullptr ? std::copy_n(static_cast<const T*>(source), count, target)
                      : std::fill_n(target, count, T(0));
  }

  void multiply(GemmArgs gemm) const {
    gemm.left.rows = gemm.output.rows = std::ssize(tokens_);
    if (!tokens_.empty()) {
      const auto own =
          gemm.coefficients != nullptr ? instruction_set().int8_gemm : instruction_set().gemm;
      args_.library_gemm ? args_.library_gemm(gemm) : own(gemm);
    }
  }

  /// Scans a stage. Its outputs go to the layer's if they belong there, and to `cells_` if asked.
  void scan(const LayerStage& stage, const Matrix& gates, bool feeds_cells) {
    const auto by_step = [&](const Matrix& matrix, std::int64_t column) {
      return Strided{matrix.at<T>(0, column), rows_per_step_ * matrix.row_stride,
                     is_rectangle() ? matrix.row_stride : 0, 1};
    };
    const bool writes_in_place = is_rectangle() && !feeds_cells;
    const Matrix& outputs = feeds_cells ? cells_ : outputs_;
    ScanArgs scan;
    scan.steps = std::ssize(tokens_) / rows_per_step_;
    scan.batch = rows_per_step_;
    scan.units = stage.units;
    scan.spare = stage.rule.channels(stage.units) - stage.units;
    if (!is_rectangle()) {
      scan.resets = {args_.resets.data != nullptr ? resets_.data() : nullptr, 1};
      scan.tokens = {places_.data(), nullptr, bounds_.data(), std::ssize(bounds_) - 1};
    }
    for (int gate = 0; gate < stage.rule.gates; ++gate) {
      scan.gates[gate] = by_step(gates, gate * stage.units);
    }
    scan.output = by_step(outputs, 0);
    if (writes_in_place) {
      scan.output = stage.output;
      scan.output.data = stage.output.at<T>(tokens_[0].t, first_sequence_, 0);
    }
    std::ranges::copy(args_.biases, scan.biases);
    scan.carry_in = scan.carry_out = cells_of(stage, first_sequence_);
    scan.last_output = static_cast<T*>(stage.last_outputs) + first_sequence_ * stage.units;
    scan.gate_scale = args_.gate_scale;
    scan.forget_sign = args_.forget_sign;
    instruction_set().scan(scan, stage.rule, element_, /*backward=*/false);
    if (stage.output.data != nullptr && !writes_in_place) {
      for_each_token(stage.units, [&](std::int64_t row, const WindowArgs::Window& window) {
        std::copy_n(outputs.at<T>(row, 0), stage.units,
                    stage.output.at<T>(args_.place(window.t), window.b, 0));
      });
    }
  }

  const LayerArgs& args_;
  const PackedWeights& packed_weights_;
  Element element_;
  std::int64_t capacity_;
  c10::DataPtr memory_;
  Matrix bias_, windows_, gates_, cells_, outputs_;

  // The block, in the order of the scan. Only a ragged one has the last three.
  std::int64_t first_sequence_ = 0;
  std::int64_t rows_per_step_ = 1;
  c10::SmallVector<WindowArgs::Window, kBlockTokens> tokens_;
  c10::SmallVector<std::int32_t, kBlockTokens> places_;
  c10::SmallVector<std::int32_t, kBlockTokens> bounds_;
  c10::SmallVector<std::uint8_t, kBlockTokens> resets_;
};

/// Returns the first sequence of each thread's share, and then the end of the last share. It is a
/// single share if the threads would have few tokens, or if one would keep the others waiting.
c10::SmallVector<std::int64_t> share_out(const LayerArgs& args, std::int64_t tokens) {
  constexpr double kMostImbalance = 1.15;
  const std::int64_t threads = at::get_num_threads();
  if (args.library_gemm || tokens < threads * kBlockTokens / 4) {
    return {0, args.count()};
  }
  c10::SmallVector<std::int64_t> bounds{0};
  std::int64_t in_share = 0;
  for (std::int64_t sequence = 0, before = 0; sequence < args.count(); ++sequence) {
    const std::int64_t length = length_of(args, sequence);
    if (length > 0 && (before + length / 2) * threads / tokens >= std::ssize(bounds)) {
      bounds.push_back(sequence);
      in_share = 0;
    }
    before += length;
    in_share += length;
    if (static_cast<double>(in_share * threads) > kMostImbalance * static_cast<double>(tokens)) {
      return {0, args.count()};
    }
  }
  bounds.push_back(args.count());
  return bounds;
}

}  // namespace

void fused_layer(const LayerArgs& args, Element element) {
  std::int64_t tokens = 0;
  for (std::int64_t sequence = 0; sequence < args.count(); ++sequence) {
    tokens += length_of(args, sequence);
  }
  const c10::SmallVector<std::int64_t> bounds = share_out(args, tokens);
  const std::int64_t shares = std::ssize(bounds) - 1;
  const std::int64_t threads_on_block = shares == 1 ? at::get_num_threads() : 1;
  const std::int64_t capacity =
      std::max(kBlockTokens * threads_on_block, args.library_gemm ? kLibraryBlockTokens : 0);
  PackedWeights packed_weights;
  for (int stage = 0; stage < args.stage_count; ++stage) {
    // For fewer tokens, the GEMM does better to pack those.
    const Matrix& weight = args.stages[stage].weight;
    if (!args.library_gemm && args.stages[stage].coefficients == nullptr &&
        tokens > std::max(capacity, weight.columns)) {
      packed_weights[stage] = instruction_set().pack_weight(weight);
    }
  }
  const auto run_shares = [&](std::int64_t begin, std::int64_t end) {
    with_element(element, [&]<typename T>() {
      BlockRunner<T>(args, packed_weights, element, std::min(capacity, tokens))
          .run(bounds[begin], bounds[end]);
    });
  };
  // Inside parallel_for, even with one task, the GEMMs and scans would get no more threads.
  shares == 1 ? run_shares(0, 1) : at::parallel_for(0, shares, 1, run_shares);
}

}  // namespace torchqrnn::kernels::cpu
