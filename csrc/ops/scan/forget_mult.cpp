// forget_mult brings any trailing shape, and a broadcast f, to the scan's three dimensions.
#include <torchqrnn/forget_mult.h>

#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

at::Tensor forget_mult_in_layout(const at::Tensor& f, const at::Tensor& x,
                                 const OptionalTensor& hidden_init, bool reverse,
                                 bool batch_first) {
  check_floating("f", f);
  check_floating("x", x);
  check_device("f", f, x);
  const SequenceLayout layout{.batch_first = batch_first, .reverse = reverse};
  const int time = layout.time_dim();
  TORCH_CHECK(x.dim() > time, "x must have at least ", time + 1, " dimensions, got ", x.dim());
  // Broadcasting from the right would line an f of lower rank up with the batch, not with time.
  TORCH_CHECK(f.dim() == x.dim() && at::is_expandable_to(f.sym_sizes(), x.sym_sizes()),
              "f must have the shape of x, ", x.sym_sizes(), ", or 1 in some dimensions, got ",
              f.sym_sizes());
  at::ScalarType dtype = x.scalar_type();
  if (is_autocast(f) && is_autocast(x)) {
    dtype = c10::promoteTypes(f.scalar_type(), dtype);
  } else {
    check_dtype("f", f, dtype);
  }

  const c10::SymIntArrayRef shape = x.sym_sizes();
  const std::size_t leading = x.dim() > 2 || batch_first ? 2 : 1;
  c10::SymInt units = 1;
  for (const c10::SymInt& size : shape.slice(leading)) {
    units *= size;
  }
  const std::array<c10::SymInt, 3> flat{shape[0], leading == 2 ? shape[1] : 1, units};

  OptionalTensor cell;
  if (is_given(hidden_init)) {
    c10::SymDimVector step_shape(shape.begin(), shape.end());
    step_shape.erase(step_shape.begin() + time);
    if (hidden_init->dim() == x.dim()) {
      step_shape.insert(step_shape.begin(), 1);
    }
    check_state("hidden_init", *hidden_init, step_shape, x);
    cell =
        hidden_init->to(at::toOpMathType(dtype)).reshape_symint({flat[layout.batch_dim()], units});
  }
  const auto flattened = [&](const at::Tensor& tensor) {
    const at::Tensor cast = tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
    const at::Tensor full = cast.sym_sizes() == shape ? cast : cast.expand_symint(shape);
    return x.dim() == 3 ? full : full.reshape_symint(flat);
  };
  const ScanInputs inputs{flattened(x), flattened(f), cell};
  const at::Tensor output =
      std::get<0>(scan(layout, inputs, {Rules::of<kernels::ForgetMultRule>()}));
  return x.dim() == 3 ? output : at::_unsafe_view_symint(output, shape);
}

template <bool BatchFirst>
at::Tensor forget_mult_kernel(const at::Tensor& f, const at::Tensor& x,
                              const OptionalTensor& hidden_init, bool reverse) {
  return forget_mult_in_layout(f, x, hidden_init, reverse, BatchFirst);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "forget_mult", TORCH_FN(forget_mult_kernel<false>));
  for (const auto key :
       {c10::DispatchKey::Autograd, c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl("forget_mult", torch::dispatch(key, TORCH_FN(forget_mult_kernel<false>)));
  }
  // Export looks through a composite, but not through an operator with kernels of its own.
  implement_composite(library, "_decomposed_forget_mult", TORCH_FN(forget_mult_kernel<false>));
  implement_composite(library, "forget_mult_batch_first", TORCH_FN(forget_mult_kernel<true>));
}

}  // namespace torchqrnn::ops

at::Tensor torchqrnn::forget_mult(const at::Tensor& f, const at::Tensor& x,
                                  const std::optional<at::Tensor>& hidden_init, bool reverse,
                                  bool batch_first) {
  return ops::forget_mult_in_layout(f, x, hidden_init, reverse, batch_first);
}
