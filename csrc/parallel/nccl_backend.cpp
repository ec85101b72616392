#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "parallel/backends.h"

namespace torchqrnn::parallel {

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const Membership& membership,
                                                    at::Device device) {
  c10::cuda::set_device(device.index());
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = membership.timeout;
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(membership.store, membership.rank,
                                                             membership.size, options);
  backend->setBoundDeviceId(device);
  return backend;
}

}  // namespace torchqrnn::parallel
