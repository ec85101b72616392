#include "distributed/gloo_declarations.h"
// The declarations must come first.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "distributed/backends.h"

namespace torchqrnn::parallel {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Membership& membership) {
  // The default options honour GLOO_SOCKET_IFNAME.
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      membership.store, membership.rank, membership.size,
      c10d::ProcessGroupGloo::Options::create_default(membership.timeout));
}

}  // namespace torchqrnn::parallel
