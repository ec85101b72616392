// One rank of tests/python/parallel/test_distributed.py.
#include <iostream>

#include "checks.h"

namespace parallel = torchqrnn::parallel;
namespace testing = torchqrnn::testing;

/// Arguments: the back end, one device per rank with commas between, and the scenarios.
int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::istringstream devices(arguments.at(1));
  std::string name;
  for (int rank = 0; rank <= parallel::local_rank(); ++rank) {
    std::getline(devices, name, ',');
  }
  const at::Device device(name);
  const parallel::ProcessGroup group =
      parallel::init_process_group(parallel::ProcessGroupOptions(device)
                                       .backend(arguments.at(0))
                                       .timeout(std::chrono::seconds(60)));
  testing::Scenarios scenarios = testing::ddp_scenarios();
  scenarios.merge(testing::ddp_mode_scenarios());
  scenarios.merge(testing::sequence_scenarios());
  for (std::size_t index = 2; index < arguments.size(); ++index) {
    scenarios.at(arguments[index])(group, device);
    std::cout << "passed " + arguments[index] + ";\n" << std::flush;
  }
  group->shutdown();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
