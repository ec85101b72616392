// Importing this loads the library, whose operators Python then reaches through torch.ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torchqrnn/build_info.h>

namespace {

pybind11::dict build_info() {
  using pybind11::literals::operator""_a;
  const torchqrnn::BuildInfo info = torchqrnn::build_info();
  return pybind11::dict("version"_a = info.version, "torch"_a = info.torch,
                        "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
                        "cuda_architectures"_a = info.cuda_architectures,
                        "cpu_instruction_set"_a = info.cpu_instruction_set,
                        "cpp_distributed_backends"_a = info.distributed_backends);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def(
      "build_info", build_info,
      "The versions built against, the CUDA architectures and the CPU instruction set in use.");
}
