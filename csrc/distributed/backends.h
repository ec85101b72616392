// Each back end has a file of its own, which confines its headers. NCCL's is optional.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace torchqrnn::parallel {

struct Membership {
  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::chrono::milliseconds timeout;
};

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Membership& membership);
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const Membership& membership,
                                                    at::Device device);

}  // namespace torchqrnn::parallel
