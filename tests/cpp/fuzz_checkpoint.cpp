// libFuzzer's entry to the checkpoint reader. `make fuzz` builds and runs it.
#include <caffe2/serialize/inline_container.h>

#include "io/reader.h"

namespace {

/// A mutated zip rarely passes its checksums, so anything else is made the pickle of a whole one.
std::string as_archive(std::string_view input) {
  if (input.starts_with("PK")) {
    return std::string(input);
  }
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, std::size_t size) {
    file.append(static_cast<const char*>(bytes), size);
    return size;
  });
  writer.writeRecord("data.pkl", input.data(), input.size());
  const std::string storage(48, '\1');
  for (std::size_t key = 0; key < 4; ++key) {
    writer.writeRecord(c10::str("data/", key), storage.data(), 16 * key);
  }
  writer.writeEndOfFile();
  return file;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  using torchqrnn::LoadOptions;
  const std::string file = as_archive({bytes, size});
  try {
    const auto options = size % 2 == 0 ? LoadOptions() : LoadOptions().key("a.b").prefix("w");
    for (const auto& entry :
         torchqrnn::detail::read_state_dict(file, LoadOptions(options).strict(size % 4 < 2))
             .tensors) {
      // Torch's own code is not instrumented, so the view is checked here.
      if (entry->defined() && entry->numel() > 0) {
        __int128 last = entry->storage_offset();
        for (std::int64_t dim = 0; dim < entry->dim(); ++dim) {
          last += static_cast<__int128>(entry->size(dim) - 1) * entry->stride(dim);
        }
        if (last < 0 || (last + 1) * entry->element_size() > entry->storage().nbytes()) {
          std::abort();
        }
      }
    }
  } catch (const std::exception&) {
    return 0;
  }
  return 0;
}

// Torch's zip reader leaks its directory when its constructor refuses a file.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __lsan_default_suppressions() {
  return "leak:mz_zip_reader";
}
