#include "ops/sequence/scan_log.h"

#include "ops/common/modes.h"

namespace torchqrnn::ops {

ScanLog*& ScanLog::slot() {
  thread_local ScanLog* log = nullptr;
  return log;
}

void ScanLog::note(const SequenceLayout& layout, const at::Tensor& sequence) {
  if (ScanLog* log = slot(); log != nullptr && is_concrete(sequence)) {
    log->scans.emplace_back(sequence.size(layout.time_dim()), sequence.size(layout.batch_dim()));
  }
}

void ScanLog::note_packed(const at::Tensor& batch_sizes) {
  if (ScanLog* log = slot();
      log != nullptr && is_concrete(batch_sizes) && batch_sizes.numel() > 0) {
    log->scans.emplace_back(batch_sizes.numel(), batch_sizes.max().item<std::int64_t>());
  }
}

}  // namespace torchqrnn::ops
