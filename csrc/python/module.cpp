// Importing this loads the library, whose operators Python then reaches through torch.ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torchqrnn/build_info.h>

#include "ops/common/dispatch.h"
#include "ops/layers/stack_operator.h"
#include "python/parallel.h"

namespace {

using pybind11::literals::operator""_a;
using torchqrnn::ops::OptionalTensor;
using Tensors = std::vector<at::Tensor>;
using Integers = std::vector<std::int64_t>;

pybind11::dict build_info() {
  const torchqrnn::BuildInfo info = torchqrnn::build_info();
  return pybind11::dict("version"_a = info.version, "torch"_a = info.torch,
                        "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
                        "cuda_architectures"_a = info.cuda_architectures,
                        "cpu_instruction_set"_a = info.cpu_instruction_set,
                        "cpp_distributed_backends"_a = info.distributed_backends);
}

/// The `_stack` operator, as torch binds its own functions. torch.ops takes as long to read these
/// arguments as a small step takes to run.
Tensors stack(const at::Tensor& input, const Tensors& weights, const Tensors& biases,
              std::string_view form, const Integers& windows, const std::vector<double>& zoneouts,
              const OptionalTensor& cell, const OptionalTensor& last_output,
              const OptionalTensor& history, const OptionalTensor& lengths,
              const OptionalTensor& resets, bool training, bool batch_first, bool bidirectional,
              double dropout, const std::optional<Tensors>& projections,
              const std::optional<Tensors>& conditions, const std::optional<Tensors>& saved_inputs,
              const std::optional<Tensors>& packing, std::string_view poolings,
              const Integers& reversed, bool dense, bool feeds_more,
              const std::optional<Tensors>& cell_weights, const std::optional<Tensors>& cell_biases,
              std::int64_t chunks) {
  static const auto op =
      torchqrnn::ops::find_operator<decltype(torchqrnn::ops::stack_operator)>("torchqrnn::_stack");
  return op.call(input, weights, biases, form, windows, zoneouts, cell, last_output, history,
                 lengths, resets, training, batch_first, bidirectional, dropout, projections,
                 conditions, saved_inputs, packing, poolings, reversed, dense, feeds_more,
                 cell_weights, cell_biases, chunks);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def(
      "build_info", build_info,
      "The versions built against, the CUDA architectures and the CPU instruction set in use.");
  module.def("stack", torch::wrap_pybind_function_no_gil(stack));
  torchqrnn::python::bind_parallel(module);
}
