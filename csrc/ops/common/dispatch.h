// Helpers for declaring operators and calling them through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <utility>

namespace torchqrnn::ops {

template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

inline void define(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
}

/// An operator made of other operators, which autograd, vmap and the compiler look through.
template <typename Function>
void define_composite(torch::Library& library, const char* schema, Function function) {
  define(library, schema);
  const std::string name = std::string(schema).substr(0, std::string_view(schema).find('('));
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), torch::dispatch(key, function));
  }
}

}  // namespace torchqrnn::ops
