#pragma once

#include <string>
#include <vector>

namespace torchqrnn {

struct BuildInfo {
  std::string version;
  std::string torch;
  std::string cuda;  ///< Empty in a CPU-only build.
  std::vector<std::string> cuda_architectures;
  std::string cpu_instruction_set;                ///< The one in use on this machine.
  std::vector<std::string> distributed_backends;  ///< Those of `parallel::init_process_group`.
};

BuildInfo build_info();

}  // namespace torchqrnn
