// How the blocks of a one-launch kernel share out its jobs, and wait for each other's results.
//
// The kernel is a list of jobs, cut into phases by barriers. A block draws the number of its next
// job from an atomic counter. Before it starts that job, it waits until a second counter shows that
// all jobs of the earlier phases are finished. With phases of 3 and 2 jobs, the block that draws
// job 4 waits for a count of 3.
//
// A job waits only for jobs with lower numbers, and running blocks have drawn those already. So the
// kernel finishes however few of its blocks the card has room for. A grid-wide barrier would need
// all of them at once, and so could not start beside another stream's kernel.
//
// Each of the last `gridDim.x` jobs ends its block. Both counters therefore count exactly as many
// times as there are jobs, and wrap to zero for the next launch.
#pragma once

#include <cuda/atomic>

#include "kernels/cuda/stack/launch.h"

namespace torchqrnn::kernels::cuda::stack {

/// All threads must make the same calls of `run` and `barrier`, which list `Args::jobs` in all.
class JobQueue {
 public:
  __device__ __forceinline__ explicit JobQueue(const Args& args) : args_(args) {
    if (threadIdx.x == 0) {
      state().job = count(args.counters.drawn);
      state().known_finished = 0;
    }
    __syncthreads();
  }

  /// Appends jobs to the list, and calls `function(job)` for those of them that this block draws.
  template <typename Function>
  __device__ __forceinline__ void run(unsigned jobs, const Function& function) {
    run_early(jobs, [&](unsigned job) {
      wait_for_earlier_phases();
      function(job);
    });
  }

  /// The same for a function that calls `wait_for_earlier_phases` itself, after whatever work does
  /// not depend on them.
  template <typename Function>
  __device__ __forceinline__ void run_early(unsigned jobs, const Function& function) {
    const unsigned first = listed_;
    listed_ += jobs;
#pragma unroll 1
    while (state().job < listed_) {
      function(state().job - first);
      finish_job();
    }
  }

  /// The jobs that are listed after this can read all that the jobs before it wrote.
  __device__ __forceinline__ void barrier() { phase_start_ = listed_; }

  __device__ __forceinline__ void wait_for_earlier_phases() const {
    if (threadIdx.x == 0 && state().known_finished < phase_start_) {
      const ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device> finished(
          *args_.counters.finished);
      while (finished.load(::cuda::memory_order_acquire) < phase_start_) {
      }
      state().known_finished = phase_start_;
    }
    __syncthreads();
  }

 private:
  /// It lies in shared memory, since the jobs have no registers to spare.
  struct State {
    unsigned job;
    /// Only thread 0 uses it. Were it not volatile, the compiler would load it in every thread, and
    /// racecheck would report those unused loads.
    volatile unsigned known_finished;
  };

  static __device__ __forceinline__ State& state() {
    __shared__ State of_block;
    return of_block;
  }

  __device__ __forceinline__ unsigned count(unsigned* counter) const {
    return atomicInc(counter, args_.jobs - 1);
  }

  /// Two warps do the two counts, so that their trips to memory overlap.
  __device__ __forceinline__ void finish_job() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      state().job = state().job + gridDim.x < args_.jobs ? count(args_.counters.drawn) : args_.jobs;
    } else if (threadIdx.x == kWarp) {
      // Nobody reads what the last jobs wrote before the kernel has ended.
      if (listed_ < args_.jobs) {
        ::cuda::atomic_thread_fence(::cuda::memory_order_release, ::cuda::thread_scope_device);
      }
      count(args_.counters.finished);
    }
    __syncthreads();
  }

  const Args& args_;
  unsigned listed_ = 0;
  unsigned phase_start_ = 0;
};

}  // namespace torchqrnn::kernels::cuda::stack
