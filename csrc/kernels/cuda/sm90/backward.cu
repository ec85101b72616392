#include "kernels/cuda/sm90/backward_epilogue.cuh"
#include "kernels/cuda/sm90/layer.cuh"

namespace torchqrnn::kernels::cuda::sm90 {
namespace {

/// A last stage is given its output's gradient, so it needs the epilogue alone. Each block draws
/// one job, and several share a multiprocessor, so that some scan while others wait for memory.
template <typename T, typename R, bool HasResets>
__global__ void __launch_bounds__(kGroupThreads, R::kGates == 2 ? 4 : 3)
    fused_scan_backward(const __grid_constant__ LayerArgs args) {
  __shared__ unsigned turn;
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (threadIdx.x == 0) {
    turn = Tables(args).draw_ticket();
  }
  __syncthreads();
  const Job job = args.tiling.job(turn / kClusterBlocks, turn % kClusterBlocks, /*backward=*/true);
  typename Shared<T, R>::Sums sums;
  BackwardEpilogue<T, R, HasResets, false>(args, {uniform(job.tile), uniform(job.column)})
      .finish(sums);
}

}  // namespace

cudaError_t launch_backward(const LayerArgs& args, const Rule& rule, Element element,
                            cudaStream_t stream) {
  return with_instance(args, rule, element, [&]<typename T, typename R, bool HasResets>() {
    // ops/kind.h says which rules can be a first stage, and which a last one.
    if constexpr (R::kTurns || std::is_same_v<R, FPooling>) {
      if (args.lines > 0) {
        return launch_instance<T, R, BackwardEpilogue<T, R, HasResets, true>>(args, stream);
      }
    }
    if constexpr (!R::kTurns) {
      if (args.lines == 0) {
        return launch_overlapping(fused_scan_backward<T, R, HasResets>,
                                  args.tiling.tickets() * kClusterBlocks, kGroupThreads,
                                  sizeof Shared<T, R>::staging[0], stream, args);
      }
    }
    return cudaErrorNotSupported;
  });
}

}  // namespace torchqrnn::kernels::cuda::sm90
