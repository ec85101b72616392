#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>
#include <torchqrnn/parallel/distributed.h>

#include <charconv>
#include <random>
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

/// A prefix for keys that no earlier attempt has used. torchrun's store outlives its workers, and
/// its count of restarts is per machine and skips some, so the ranks agree on a random one. Each
/// knows it for new because it comes under a key that this process has just made up.
std::string fresh_prefix(const Membership& member) {
  c10d::Store& store = *member.store;
  std::random_device random;
  std::string own = c10::str(random(), "-", random(), "-", random());
  if (member.rank != 0) {
    store.set(c10::str("asks/", member.rank), own);
    std::string prefix = store.get_to_str("answer/" + own);
    store.set(c10::str(prefix, "/heard/", member.rank), "");
    return prefix;
  }
  const auto deadline = std::chrono::steady_clock::now() + member.timeout;
  for (int rank = 1; rank < member.size; ++rank) {
    while (!store.check({c10::str(own, "/heard/", rank)})) {
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "Rank ", rank,
                  " did not join the process group within ", member.timeout.count(), " ms");
      store.set("answer/" + store.get_to_str(c10::str("asks/", rank)), own);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return own;
}

/// Tells apart the groups that this process makes of the same ranks.
std::string group_name(const std::vector<int>& ranks) {
  static std::mutex mutex;
  static std::map<std::vector<int>, int> counts;
  const std::scoped_lock lock(mutex);
  return c10::str("torchqrnn/", c10::Join(",", ranks), "/", counts[ranks]++);
}

Membership join_store(std::vector<int> ranks, std::chrono::milliseconds timeout) {
  const int size = integer_variable("WORLD_SIZE", 1, std::numeric_limits<int>::max());
  const int rank = integer_variable("RANK", 0, size - 1);
  const std::string name = group_name(ranks);
  if (ranks.empty()) {
    ranks.resize(size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  const std::set<int> distinct(ranks.begin(), ranks.end());
  TORCH_CHECK_VALUE(distinct.size() == ranks.size() && distinct.contains(rank) &&
                        *distinct.begin() >= 0 && *distinct.rbegin() < size,
                    "ranks must be distinct, lie in [0, ", size, ") and hold this rank, ", rank,
                    ", got ", c10::Join(", ", ranks));
  c10d::TCPStoreOptions options;
  options.port = integer_variable("MASTER_PORT", 0, std::numeric_limits<std::uint16_t>::max());
  // torchrun usually serves the store itself.
  options.isServer = rank == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = size;
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = timeout;
  auto store = c10::make_intrusive<c10d::TCPStore>(required_variable("MASTER_ADDR"), options);
  Membership member{c10::make_intrusive<c10d::PrefixStore>(name, store),
                    static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin()),
                    static_cast<int>(ranks.size()), timeout};
  member.store = c10::make_intrusive<c10d::PrefixStore>(fresh_prefix(member), store);
  return member;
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

  const Membership membership = join_store(options.ranks(), options.timeout());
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
  // A back end takes the group's bound device when it is added.
  group->setBoundDeviceId(backend->getBoundDeviceId());
  group->setBackend(device.type(), type, backend);
  if (device.is_cuda() && type == c10d::ProcessGroup::GLOO) {
    group->setBackend(at::kCPU, type, backend);
  }
  return group;
}

}  // namespace torchqrnn::parallel
