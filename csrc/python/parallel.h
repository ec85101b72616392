// What the Python wrappers share with the C++ ones.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "parallel/exchange.h"
#include "parallel/stages.h"
#include "parallel/time_split.h"

namespace torchqrnn::python {

inline parallel::ProcessGroup held(c10d::ProcessGroup* group) {
  return parallel::ProcessGroup::reclaim_copy(group);
}

inline void bind_parallel(pybind11::module_& module) {
  namespace detail = parallel::detail;
  using torch::wrap_pybind_function;
  using torch::wrap_pybind_function_no_gil;

  module.def("even_bounds", &ops::even_bounds);
  module.def("stages_of", &detail::stages_of);

  module.def("start_alike", wrap_pybind_function_no_gil(
                                [](c10d::ProcessGroup* group, const detail::NamedTensors& tensors) {
                                  detail::start_alike(held(group), tensors, "SequenceParallel");
                                }));
  module.def("with_summed_grads", wrap_pybind_function([](c10d::ProcessGroup* group,
                                                          const std::vector<at::Tensor>& all) {
               return detail::with_summed_grads(held(group), all);
             }));
  module.def("with_time_split",
             [](c10d::ProcessGroup* group, at::Device device, const pybind11::function& call) {
               pybind11::object result;
               {
                 const pybind11::gil_scoped_release others_may_wait;
                 detail::with_time_split(held(group), device, detail::Summing::Caller, [&] {
                   const pybind11::gil_scoped_acquire python;
                   result = call();
                 });
               }
               return result;
             });
}

}  // namespace torchqrnn::python
