// The job queue's counters. Clearing a pair for each launch would add up to a quarter to the time
// of the smallest stacks, so each stream keeps one, which its kernels leave at zero.
#include <map>
#include <mutex>
#include <tuple>

#include "kernels/cuda/stack/launch.h"

namespace torchqrnn::kernels::cuda::stack {
namespace {

constexpr std::size_t kPairs = 1 << 13;

/// The two counters of a pair lie far apart, since blocks poll one while they draw from the other.
__device__ unsigned table[2][kPairs];

}  // namespace

cudaError_t find_counters(int device, cudaStream_t stream, Counters& counters) {
  // A graph may be replayed on any stream, so each capture gets pairs of its own.
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  unsigned long long stream_id = reinterpret_cast<std::uintptr_t>(stream);
  cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, &capture);
  const bool is_captured = status != cudaStreamCaptureStatusNone;
  if (error == cudaSuccess && !is_captured) {
    capture = 0;
    error = cudaStreamGetId(stream, &stream_id);
  }

  static std::mutex mutex;
  static std::map<std::tuple<int, bool, unsigned long long, unsigned long long>, unsigned*> pairs;
  const std::scoped_lock lock(mutex);
  const std::tuple key(device, is_captured, capture, stream_id);
  if (error == cudaSuccess && !pairs.contains(key) && pairs.size() < kPairs) {
    void* first = nullptr;
    error = cudaGetSymbolAddress(&first, table);
    if (error == cudaSuccess) {
      pairs.emplace(key, static_cast<unsigned*>(first) + pairs.size());
    }
  }
  const auto found = pairs.find(key);
  counters = found != pairs.end() ? Counters{found->second, found->second + kPairs} : Counters{};
  return error;
}

}  // namespace torchqrnn::kernels::cuda::stack
