// The CPU scan. This file shares the work out among threads, and block_scan.h does one share.
//
// A channel is one unit of one sequence, and channels do not depend on each other. With 2 threads
// and a batch of 4 sequences of 256 units, each thread takes 2 sequences, which are 512 channels.
// It walks through time with those cells in L1, a vector of channels at once. Forward stores the
// cells every 16 steps, as checkpoints. Backward goes through those intervals from the last to the
// first: it recomputes an interval's cells, and then sends the gradient back through them.
//
// No result depends on the number of threads.
#include <ATen/Parallel.h>

#include <cstring>

#include "kernels/cpu/block_scan.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/narrow_scan.h"

namespace torchqrnn::kernels::cpu::CPU_CAPABILITY {
namespace {

// Forward keeps a block's cells in L1; backward keeps a checkpoint's worth of its steps in L2.
constexpr std::int64_t kForwardChannels = 4096;
constexpr std::int64_t kBackwardChannels = 768;

/// After this many steps, most sequences have forgotten their first cell to the last bit.
constexpr std::int64_t kForgettingSteps = 256;

std::int64_t useful_threads(const Sequences& shape) {
  constexpr std::int64_t kElementsWorthAThread = 16384;
  return std::clamp<std::int64_t>(shape.steps * shape.channels() / kElementsWorthAThread, 1,
                                  at::get_num_threads());
}

/// The width of each of `columns` blocks in a row, in whole cache lines of cells.
template <typename Scan>
std::int64_t column_width(const Sequences& shape, std::int64_t columns) {
  constexpr std::int64_t kCacheLine = std::int64_t{16} * Scan::kUnits;
  return ceil_div(ceil_div(shape.units, columns), kCacheLine) * kCacheLine;
}

/// Cuts the channels into blocks of about `limit` or fewer, and into one per thread at least.
template <typename Scan, typename Function>
void for_each_row_block(const ScanArgs& args, std::int64_t limit, const Function& function) {
  const std::int64_t threads = useful_threads(args);
  const std::int64_t wanted = ceil_div(ceil_div(args.channels(), limit), threads) * threads;
  const std::int64_t rows = ceil_div(args.batch, wanted);
  const std::int64_t width = column_width<Scan>(args, ceil_div(wanted, args.batch));
  const std::int64_t columns = ceil_div(args.units, width);
  const std::int64_t blocks = ceil_div(args.batch, rows) * columns;
  at::parallel_for(0, blocks, ceil_div(blocks, threads), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t block = begin; block < end; ++block) {
      const std::int64_t b = block / columns * rows;
      const std::int64_t h = block % columns * width;
      Scan scan(args, {b, std::min(b + rows, args.batch), h, std::min(width, args.units - h)});
      function(scan);
    }
  });
}

/// Shares a ragged batch out in groups of sequences with about as many tokens. Where one sequence
/// is too long for that, the channels are cut as well.
template <typename Scan, typename Function>
void for_each_ragged_block(const ScanArgs& args, std::int64_t limit, const Function& function) {
  std::int64_t longest = 1;
  for (std::int64_t sequence = 0; sequence < args.count(); ++sequence) {
    longest = std::max(longest, args.span(sequence).end - args.span(sequence).begin);
  }
  const std::int64_t threads = useful_threads(args);
  const std::int64_t groups = std::clamp<std::int64_t>(args.steps / longest, 1, threads);
  const std::int64_t width =
      column_width<Scan>(args, std::max(ceil_div(args.units, limit), threads / groups));
  const std::int64_t tasks = groups * ceil_div(args.units, width);
  at::parallel_for(0, tasks, ceil_div(tasks, threads), [&](std::int64_t begin, std::int64_t end) {
    Scan scan(args, {});
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t h = task / groups * width;
      for (std::int64_t sequence = 0; sequence < args.count(); ++sequence) {
        const Span span = args.span(sequence);
        if ((span.begin + span.end) / 2 * groups / (args.steps + 1) == task % groups) {
          scan.start({sequence, sequence + 1, h, std::min(width, args.units - h)});
          function(scan);
        }
      }
    }
  });
}

template <typename T, typename R, typename Function>
void for_each_block(const ScanArgs& args, std::int64_t limit, const Function& function) {
  if (R::kPooling && args.is_ragged()) {
    for_each_ragged_block<BlockScan<T, R>>(args, limit, function);
  } else {
    for_each_row_block<BlockScan<T, R>>(args, limit, function);
  }
}

/// For rows too short to share. Each thread scans a span of time from zero. Then the start of each
/// span is redone from the true cell: if the two runs have met, the rest stands, and if not, it is
/// redone too.
template <typename Scan>
void forward_by_time(const ScanArgs& args, std::int64_t spans) {
  const Block all{0, args.batch, 0, args.units};
  const auto start = [&](std::int64_t span) { return args.steps * span / spans; };
  using Cells = std::remove_reference_t<decltype(std::declval<Scan>().cells())>;
  using Cell = typename Cells::value_type;
  std::vector<Cells> early(spans);
  std::vector<Cells> last(spans);
  at::parallel_for(0, spans, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t span = begin; span < end; ++span) {
      Scan scan(args, all);
      if (span > 0) {
        std::fill(scan.cells().begin(), scan.cells().end(), Cell(0));
      }
      scan.forward(start(span), start(span) + kForgettingSteps);
      early[span] = scan.cells();
      scan.forward(start(span) + kForgettingSteps, start(span + 1));
      last[span] = scan.cells();
    }
  });
  // Returns whether the two runs have met.
  const auto redo_start = [&](Scan& scan, std::int64_t span) {
    scan.cells() = last[span - 1];
    scan.forward(start(span), start(span) + kForgettingSteps);
    return std::memcmp(scan.cells().data(), early[span].data(),
                       early[span].size() * sizeof(Cell)) == 0;
  };
  std::vector<char> met(spans, 1);
  at::parallel_for(0, spans, 1, [&](std::int64_t begin, std::int64_t end) {
    Scan scan(args, all);
    for (std::int64_t span = std::max<std::int64_t>(begin, 1); span < end; ++span) {
      met[span] = redo_start(scan, span);
    }
  });
  // After a span whose runs did not meet, the next one started from a wrong cell.
  Scan scan(args, all);
  for (std::int64_t span = 1; span < spans; ++span) {
    if (met[span - 1] == 0 || met[span] == 0) {
      met[span] = redo_start(scan, span);
    }
    if (met[span] == 0) {
      scan.forward(start(span) + kForgettingSteps, start(span + 1));
      last[span] = scan.cells();
    }
  }
}

/// A large output is fresh from the system. Threads that each write a part of every row would
/// queue for the same pages, so each first touches a span of its own.
template <typename T>
void map_output_pages(const ScanArgs& args) {
  constexpr std::int64_t kPage = 4096 / sizeof(T);
  constexpr std::int64_t kFreshPages = 8192;
  const std::int64_t pages = args.steps * args.batch * args.units / kPage;
  // Not where the other direction's output lies between its rows.
  const std::int64_t extent = args.output.offset(0, args.batch - 1, args.units) +
                              std::abs(args.output.step) * (args.steps - 1);
  if (extent == args.steps * args.batch * args.units && pages >= kFreshPages &&
      at::get_num_threads() > 1) {
    T* output = args.output.at<T>(args.output.step < 0 ? args.steps - 1 : 0, 0, 0);
    at::parallel_for(0, pages, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t page = begin; page < end; ++page) {
        output[page * kPage] = T(0);
      }
    });
  }
}

template <typename T, typename R>
void forward(const ScanArgs& args) {
  // Pooling is bound by its activations, which share out well by channel.
  if constexpr (!R::kPooling && R::kUnits == 1) {
    const std::int64_t spans = std::min(useful_threads(args), args.steps / (8 * kForgettingSteps));
    if (NarrowScan<T, R>::suits(args)) {
      return spans > 1 ? forward_by_time<NarrowScan<T, R>>(args, spans)
                       : NarrowScan<T, R>(args, {}).forward(0, args.steps);
    }
    if (spans > 1 && args.channels() < spans * kForwardChannels) {
      return forward_by_time<BlockScan<T, R>>(args, spans);
    }
  }
  map_output_pages<T>(args);
  for_each_block<T, R>(args, kForwardChannels, [](BlockScan<T, R>& scan) { scan.forward(); });
}

}  // namespace

void scan(const ScanArgs& args, const Rule& rule, Element element, bool backward) {
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      if constexpr (Rules::of<R>().has_kernel(sizeof(T), false)) {
        if (!backward) {
          forward<T, R>(args);
        } else if constexpr (R::kHasBackward) {
          for_each_block<T, R>(args, kBackwardChannels,
                               [](BlockScan<T, R>& scan) { scan.backward(); });
        }
      }
    });
  });
}

}  // namespace torchqrnn::kernels::cpu::CPU_CAPABILITY
