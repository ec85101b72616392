// The GEMM: gates = weights · windowsᵀ, a line of depth at a time, through a ring of buffers.
#pragma once

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

/// Waits until the other consumer has taken its buffers, and multiplies this iteration's.
template <typename T, typename R>
__device__ __forceinline__ void multiply_job(const LayerArgs& args, unsigned iteration,
                                             typename Shared<T, R>::Sums& sums) {
  using Memory = Shared<T, R>;
  constexpr int kBuffers = Memory::kBuffers;
  Memory& shared = Memory::get();
  const auto release = [&](unsigned count) {
    if (const int lane = threadIdx.x % 32; lane < kClusterBlocks) {
      arrive_in(lane, shared.emptied[count % kBuffers]);
    }
  };
  const int lines = args.lines;
  __builtin_assume(lines > 0);
  unsigned count = iteration * lines;
#pragma unroll 1
  for (int line = 0; line < lines; ++line, ++count) {
    // Inside the loop, so that setting up the sums comes before it.
    if (line == 0 && iteration > 0) {
      sync_named<kConsumerThreads>(kPingPongBarrier + iteration % kConsumers);
    }
    auto& buffer = shared.buffers[count % kBuffers];
    wait_for(shared.filled[count % kBuffers], count / kBuffers % 2);
    // The tensor cores read through another proxy than the gathered rows were written through.
    ptx::fence_proxy_async(ptx::space_shared);
    const std::uint64_t weights = describe_operand(buffer.weights);
    const std::uint64_t inputs = weights + sizeof buffer.weights / kChunkBytes;
    hold(sums);
    wgmma_fence();
#pragma unroll
    for (int chunk = 0; chunk < kLineChunks; chunk += 2) {
#pragma unroll
      for (int gate = 0; gate < R::kGates; ++gate) {
        multiply<T>(sums[gate], weights + gate * kColumnUnits * kLineChunks + chunk,
                    inputs + chunk);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (line > 0) {
      release(count - 1);
    }
  }
  arrive_named<kConsumerThreads>(kPingPongBarrier + (iteration + 1) % kConsumers);
  wgmma_wait<0>();
  hold(sums);
  release(count - 1);
}

}  // namespace torchqrnn::kernels::cuda::sm90
