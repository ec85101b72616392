// The zip container that torch.save writes.
#pragma once

#include <ATen/core/Tensor.h>
#include <caffe2/serialize/inline_container.h>

#include <string>
#include <string_view>

namespace torchqrnn::detail {

class TensorArchive {
 public:
  /// `file` must outlive the archive.
  explicit TensorArchive(std::string_view file);

  /// A record's bytes within the file, checked against their CRC. Read each once.
  std::string_view record(const std::string& name);

 private:
  std::string_view file_;
  std::size_t unread_;  ///< Records that overlap could make a small file fill the memory.
  caffe2::serialize::PyTorchStreamReader reader_;
};

}  // namespace torchqrnn::detail
