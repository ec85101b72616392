// Prints a module as its name and the options that were chosen.
#pragma once

#include <ostream>
#include <utility>

namespace torchqrnn::detail {

/// The closing bracket comes when it goes out of scope.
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
