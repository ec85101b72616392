#include <c10/cuda/CUDAFunctions.h>

// Newer versions of torch have only the second.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "distributed/backends.h"

namespace torchqrnn::parallel {

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const Membership& membership,
                                                    at::Device device) {
  c10::cuda::set_device(device.index());
  auto options = NcclBackend::Options::create();
  options->timeout = membership.timeout;
  auto backend =
      c10::make_intrusive<NcclBackend>(membership.store, membership.rank, membership.size, options);
  backend->setBoundDeviceId(device);
  return backend;
}

}  // namespace torchqrnn::parallel
