// A stack whose layers lie on several devices. GPU work is asynchronous, so one device starts the
// next piece of the batch while another finishes the last.
#pragma once

#include "ops/layers/interceptor.h"

namespace torchqrnn::ops {

/// Cuts time into `chunks` pieces, or the batch if that is packed or a layer is reversed. The
/// results are on the last layer's device.
class Pipelining : public Interceptor {
 public:
  explicit Pipelining(std::int64_t chunks) : chunks_(chunks) {}

  bool begin() override { return true; }
  Result run(const Batch& batch, Layers layers, const State& state,
             const LoopOptions& options) override;

 private:
  std::int64_t chunks_;
};

}  // namespace torchqrnn::ops
