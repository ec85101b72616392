// The CPU kernels. scan.cpp is compiled once for each of the instruction sets.
#pragma once

#include "kernels/args.h"

namespace torchqrnn::kernels::cpu {

namespace DEFAULT {
void scan(const ScanArgs& args, const Rule& rule, Element element, bool backward);
}

namespace AVX2 {
void scan(const ScanArgs& args, const Rule& rule, Element element, bool backward);
}

namespace AVX512 {
void scan(const ScanArgs& args, const Rule& rule, Element element, bool backward);
}

struct InstructionSet {
  const char* name;  ///< "AVX512", "AVX2" or "DEFAULT".
  decltype(&DEFAULT::scan) scan;
};

/// The one that torch itself uses.
const InstructionSet& instruction_set();

void window(const WindowArgs& args, Element element, bool backward);

}  // namespace torchqrnn::kernels::cpu
