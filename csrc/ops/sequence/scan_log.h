// The sizes that recurrent layers see, from which a wrapper tells that it has cut time by mistake.
#pragma once

#include <utility>
#include <vector>

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// Its steps and its sequences.
using LoggedScan = std::pair<std::int64_t, std::int64_t>;

/// While it lives, it lists this thread's scans.
class ScanLog {
 public:
  ScanLog() : outer_(std::exchange(slot(), this)) {}
  ScanLog(const ScanLog&) = delete;
  ScanLog& operator=(const ScanLog&) = delete;
  ~ScanLog() { slot() = outer_; }

  static void note(const SequenceLayout& layout, const at::Tensor& sequence);
  static void note_packed(const at::Tensor& batch_sizes);

  std::vector<LoggedScan> scans;

 private:
  static ScanLog*& slot();

  ScanLog* outer_;
};

}  // namespace torchqrnn::ops
