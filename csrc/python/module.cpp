// Importing this loads the library, whose operators Python then reaches through torch.ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torchqrnn/build_info.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/layers/stack_operator.h"
#include "python/parallel.h"

namespace {

using pybind11::literals::operator""_a;
namespace ops = torchqrnn::ops;

pybind11::dict build_info() {
  const torchqrnn::BuildInfo info = torchqrnn::build_info();
  return pybind11::dict("version"_a = info.version, "torch"_a = info.torch,
                        "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
                        "cuda_architectures"_a = info.cuda_architectures,
                        "cpu_instruction_set"_a = info.cpu_instruction_set,
                        "cpp_distributed_backends"_a = info.distributed_backends);
}

/// What pybind11 can make, for an argument that only refers to a list.
template <typename Argument>
struct Owned : std::type_identity<Argument> {};
template <typename Entry>
struct Owned<c10::ArrayRef<Entry>> : std::type_identity<const std::vector<Entry>&> {};
template <typename Entry>
struct Owned<std::optional<c10::ArrayRef<Entry>>>
    : std::type_identity<const std::optional<std::vector<Entry>>&> {};

/// torch.ops takes as long to read a stack's arguments as a small step takes to run.
template <typename Result, typename... Argument>
auto bound_operator(const char* name, Result (* /*kernel*/)(Argument...)) {
  return torch::wrap_pybind_function_no_gil(
      [op = ops::find_operator<Result(Argument...)>(name)](
          typename Owned<Argument>::type... given) -> Result { return op.call(given...); });
}

std::int64_t size_hint(const c10::SymInt& size) {
  const pybind11::gil_scoped_acquire python;
  return pybind11::cast(size).attr("node").attr("hint").cast<std::int64_t>();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def(
      "build_info", build_info,
      "The versions built against, the CUDA architectures and the CPU instruction set in use.");
  module.def("run_stack", bound_operator("torchqrnn::_run_stack", ops::stack_operator));
  module.def("parameter_shapes", [](std::string_view kind, std::int64_t inputs,
                                    std::int64_t hidden_size, std::int64_t proj_size, bool bias) {
    return ops::kind_named(kind).parameter_shapes(inputs, hidden_size, proj_size, bias);
  });
  module.def("bias_factors",
             [](std::string_view kind, const at::Tensor& first, const at::Tensor& second) {
               const ops::Kind& own = ops::kind_named(kind);
               return own.bias_factors(own.units({first, second}, 1), first);
             });
  ops::read_size_hint = size_hint;
  torchqrnn::python::bind_parallel(module);
}
