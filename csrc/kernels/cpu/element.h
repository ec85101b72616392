#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "kernels/args.h"

namespace torchqrnn::ops::cpu {

/// Calls `function.template operator()<T>()` with the element's host type.
template <typename Function>
void with_element(Element element, const Function& function) {
  with_element_of<c10::Half, c10::BFloat16>(element, function);
}

}  // namespace torchqrnn::ops::cpu
