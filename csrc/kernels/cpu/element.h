#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "kernels/arrays.h"

namespace torchqrnn::kernels::cpu {

/// Calls `function.template operator()<T>()` with the element's host type.
template <typename Function>
void with_element(Element element, const Function& function) {
  with_element_of<c10::Half, c10::BFloat16>(element, function);
}

}  // namespace torchqrnn::kernels::cpu
