#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>
#include <torchqrnn/parallel/distributed.h>

#include <atomic>
#include <charconv>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "distributed/backends.h"

namespace torchqrnn::parallel {
namespace {

std::string required_variable(const char* name) {
  const std::optional<std::string> value = c10::utils::get_env(name);
  TORCH_CHECK(value, name, " is not set. Start the program with `torchrun --no-python`.");
  return *value;
}

int integer_variable(const char* name, int lowest, int highest) {
  const std::string text = required_variable(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TORCH_CHECK(error == std::errc() && *end == '\0' && value >= lowest && value <= highest, name,
              " must be an integer in [", lowest, ", ", highest, "], got '", text, "'");
  return value;
}

Membership join_store(std::chrono::milliseconds timeout) {
  const int size = integer_variable("WORLD_SIZE", 1, std::numeric_limits<int>::max());
  const int rank = integer_variable("RANK", 0, size - 1);
  c10d::TCPStoreOptions options;
  options.port = integer_variable("MASTER_PORT", 0, std::numeric_limits<std::uint16_t>::max());
  // torchrun usually serves the store itself.
  options.isServer = rank == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = size;
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = timeout;
  auto store = c10::make_intrusive<c10d::TCPStore>(required_variable("MASTER_ADDR"), options);
  // The store outlives restarts and earlier groups, whose keys must not be taken for ours.
  static std::atomic<int> groups = 0;
  const std::string prefix = c10::str(
      "torchqrnn/", c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or("0"), "/", groups++);
  return {c10::make_intrusive<c10d::PrefixStore>(prefix, store), rank, size, timeout};
}

}  // namespace

bool is_launched_distributed() {
  return c10::utils::has_env("WORLD_SIZE");
}

int local_rank() {
  return c10::utils::has_env("LOCAL_RANK")
             ? integer_variable("LOCAL_RANK", 0, std::numeric_limits<int>::max())
             : 0;
}

ProcessGroup init_process_group(const ProcessGroupOptions& options) {
  at::Device device = options.device();
  const char* const default_backend = device.is_cuda() ? "nccl" : "gloo";
  const std::string name = options.backend().empty() ? default_backend : options.backend();
  TORCH_CHECK_VALUE(name == "gloo" || (name == "nccl" && device.is_cuda()),
                    "backend must be 'gloo', or 'nccl' with a CUDA device, got '", name, "' with ",
                    device);
  if (device.is_cuda()) {
    if (!device.has_index()) {
      device.set_index(static_cast<at::DeviceIndex>(local_rank()));
    }
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  }

  const Membership membership = join_store(options.timeout());
  c10::intrusive_ptr<c10d::Backend> backend;
  const auto type = name == "gloo" ? c10d::ProcessGroup::GLOO : c10d::ProcessGroup::NCCL;
  if (type == c10d::ProcessGroup::GLOO) {
    backend = make_gloo_backend(membership);
  }
#ifdef USE_C10D_NCCL
  if (type == c10d::ProcessGroup::NCCL) {
    backend = make_nccl_backend(membership, device);
  }
#endif
  TORCH_CHECK(
      backend,
      "torchqrnn was built without NCCL. Install the CUDA toolkit and nccl.h, and rebuild.");

  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(membership.store, membership.rank, membership.size);
  group->setDefaultBackend(type);
  group->setBackend(device.type(), type, backend);
  if (device.is_cuda() && type == c10d::ProcessGroup::GLOO) {
    group->setBackend(at::kCPU, type, backend);
  }
  return group;
}

}  // namespace torchqrnn::parallel
