// scan_kernel.cpp is compiled once for each of these instruction sets.
#pragma once

#include "kernels/args.h"

namespace torchqrnn::ops::cpu {

namespace DEFAULT {
void scan(const ScanArgs& args, Rule rule, Element element, bool backward);
}

namespace AVX2 {
void scan(const ScanArgs& args, Rule rule, Element element, bool backward);
}

namespace AVX512 {
void scan(const ScanArgs& args, Rule rule, Element element, bool backward);
}

/// The one in use: "AVX512", "AVX2" or "DEFAULT".
const char* instruction_set();

}  // namespace torchqrnn::ops::cpu
