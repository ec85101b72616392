#include <torchqrnn/forget_mult.h>
#include <torchqrnn/nn/forget_mult.h>

#include "nn/printing.h"

namespace torchqrnn {

void ForgetMultImpl::pretty_print(std::ostream& stream) const {
  detail::OptionPrinter(stream, "ForgetMult")
      .add("reverse", options.reverse(), false)
      .add("batch_first", options.batch_first(), false);
}

at::Tensor ForgetMultImpl::forward(const at::Tensor& f, const at::Tensor& x,
                                   const at::Tensor& hidden_init) {
  return forget_mult(f, x, hidden_init, options.reverse(), options.batch_first());
}

}  // namespace torchqrnn
