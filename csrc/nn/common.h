// What the modules' sources share.
#pragma once

#include <torchqrnn/parallel/nested.h>

#include "ops/stack/stack.h"

namespace torchqrnn::detail {

using parallel::detail::with_data;

/// It is set in the threads of `data_parallel`, whose replicas are thrown away after the call.
inline thread_local bool thread_runs_a_replica = false;

inline ops::Batch as_batch(const at::Tensor& input, const at::Tensor& lengths,
                           const at::Tensor& resets, bool batch_first) {
  return {input, ops::if_defined(lengths), ops::if_defined(resets), std::nullopt, batch_first};
}

inline ops::Batch as_batch(const PackedSequence& input) {
  return {.data = input.data(),
          .packing = ops::Packing{input.batch_sizes(), ops::if_defined(input.sorted_indices()),
                                  ops::if_defined(input.unsorted_indices())}};
}

/// Prints a module as its name and the options that differ from their usual values. The closing
/// bracket comes when the printer goes out of scope.
class OptionPrinter {
 public:
  OptionPrinter(std::ostream& stream, const char* module) : stream_(stream) {
    stream_ << std::boolalpha << "torchqrnn::" << module << "(";
  }
  OptionPrinter(const OptionPrinter&) = delete;
  OptionPrinter& operator=(const OptionPrinter&) = delete;
  ~OptionPrinter() { stream_ << ")"; }

  template <typename Value>
  OptionPrinter& add(const char* name, const Value& value) {
    stream_ << std::exchange(separator_, ", ") << name << "=" << value;
    return *this;
  }

  template <typename Value, typename Usual>
  OptionPrinter& add(const char* name, const Value& value, const Usual& unless) {
    return value == unless ? *this : add(name, value);
  }

 private:
  std::ostream& stream_;
  const char* separator_ = "";
};

}  // namespace torchqrnn::detail
