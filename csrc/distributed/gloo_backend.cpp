// Torch contains Gloo but does not ship its headers. Torch's own header only holds pointers to
// Gloo's types and overrides its store, none of which this library touches, so these declarations
// are enough. The build supplies empty files for the headers that torch includes.
#include "distributed/backends.h"

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace torchqrnn::parallel {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Membership& membership) {
  // The default options honour GLOO_SOCKET_IFNAME.
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      membership.store, membership.rank, membership.size,
      c10d::ProcessGroupGloo::Options::create_default(membership.timeout));
}

}  // namespace torchqrnn::parallel
