// The extension module. Importing it loads the library, whose operators Python reaches through
// torch.ops. It also binds the few functions that are no operators.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torchqrnn/build_info.h>
#include <torchqrnn/parallel/data_parallel.h>

#include "ops/stack/stack.h"
#include "parallel/shared.h"

namespace {

using pybind11::literals::operator""_a;
using torch::wrap_pybind_function;
using torch::wrap_pybind_function_no_gil;
using Tensors = std::vector<at::Tensor>;
namespace ops = torchqrnn::ops;
namespace wrappers = torchqrnn::parallel::detail;

pybind11::dict build_info() {
  const torchqrnn::BuildInfo info = torchqrnn::build_info();
  return pybind11::dict("version"_a = info.version, "torch"_a = info.torch,
                        "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
                        "cuda_architectures"_a = info.cuda_architectures,
                        "cpu_instruction_set"_a = info.cpu_instruction_set,
                        "cpp_distributed_backends"_a = info.distributed_backends);
}

/// A list argument only refers to its entries, so pybind11 must make a vector that holds them.
template <typename Argument>
struct Owned : std::type_identity<Argument> {};
template <typename Entry>
struct Owned<c10::ArrayRef<Entry>> : std::type_identity<const std::vector<Entry>&> {};
template <typename Entry>
struct Owned<std::optional<c10::ArrayRef<Entry>>>
    : std::type_identity<const std::optional<std::vector<Entry>>&> {};

/// Binds an operator directly. torch.ops takes as long to read a stack's arguments as a small step
/// takes to run.
template <typename Result, typename... Argument>
auto bound_operator(const char* name, Result (* /*kernel*/)(Argument...)) {
  return wrap_pybind_function_no_gil(
      [op = ops::find_operator<Result(Argument...)>(name)](
          typename Owned<Argument>::type... given) -> Result { return op.call(given...); });
}

std::int64_t size_hint(const c10::SymInt& size) {
  const pybind11::gil_scoped_acquire python;
  return pybind11::cast(size).attr("node").attr("hint").cast<std::int64_t>();
}

torchqrnn::parallel::ProcessGroup held(c10d::ProcessGroup* group) {
  return torchqrnn::parallel::ProcessGroup::reclaim_copy(group);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def(
      "build_info", build_info,
      R"(Return the versions built against, the CUDA architectures and the CPU instruction set.

Example:
    >>> build_info()["cpu_instruction_set"] in ("AVX512", "AVX2", "DEFAULT")
    True
)");
  module.def("run_stack", bound_operator("torchqrnn::_run_stack", ops::run_stack));
  module.def("parameter_shapes", [](std::string_view kind, std::int64_t inputs,
                                    std::int64_t hidden_size, std::int64_t proj_size, bool bias) {
    return ops::kind_named(kind).parameter_shapes(inputs, hidden_size, proj_size, bias);
  });
  module.def("bias_factors",
             [](std::string_view kind, const at::Tensor& first, const at::Tensor& second) {
               const ops::Kind& named = ops::kind_named(kind);
               return named.bias_factors(named.units({first, second}, 1), first);
             });
  ops::read_size_hint = size_hint;

  module.def("even_bounds", &ops::even_bounds);
  using wrappers::Leaf;
  using wrappers::Split;
  pybind11::class_<Leaf>(module, "Leaf")
      .def(pybind11::init([](const at::Tensor& data, const ops::OptionalTensor& batch_sizes,
                             const ops::OptionalTensor& sorted_indices) {
        return Leaf{data, batch_sizes.value_or(at::Tensor()),
                    sorted_indices.value_or(at::Tensor())};
      }))
      .def("parts", [](const Leaf& leaf) {
        return std::tie(leaf.data, leaf.batch_sizes, leaf.sorted_indices);
      });
  pybind11::class_<Split>(module, "Split")
      .def(pybind11::init<std::vector<std::int64_t>, Leaf>())
      .def("cut", &Split::cut)
      .def("join", &Split::join);
  module.def("assign_layers", &wrappers::assign_layers);
  module.def("start_alike", wrap_pybind_function_no_gil([](c10d::ProcessGroup* group,
                                                           const wrappers::NamedTensors& tensors) {
               wrappers::start_alike(held(group), tensors, "SequenceParallel");
             }));
  module.def("with_summed_grads",
             wrap_pybind_function([](c10d::ProcessGroup* group, const Tensors& all) {
               return wrappers::with_summed_grads(held(group), all);
             }));
  module.def("with_time_split",
             [](c10d::ProcessGroup* group, at::Device device, const pybind11::function& call) {
               pybind11::object result;
               {
                 const pybind11::gil_scoped_release others_may_wait;
                 wrappers::with_time_split(held(group), device, /*sums_grads=*/false, [&] {
                   const pybind11::gil_scoped_acquire python;
                   result = call();
                 });
               }
               return result;
             });
}
