#include <torch/headeronly/version.h>
#include <torchqrnn/build_info.h>

#include <iterator>
#include <sstream>

#include "kernels/cpu/kernels.h"

namespace torchqrnn {
namespace {

std::vector<std::string> words(const char* text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

}  // namespace

BuildInfo build_info() {
  return {TORCHQRNN_VERSION,
          TORCH_VERSION,
          TORCHQRNN_CUDA_VERSION,
          words(TORCHQRNN_CUDA_ARCHITECTURES),
          kernels::cpu::instruction_set().name,
          words(TORCHQRNN_BACKENDS)};
}

}  // namespace torchqrnn
