#include "io/reader.h"

namespace torchqrnn::detail {
namespace {

/// Whether these bytes are a zip's directory with a compressed record. Torch's reader unpacks the
/// version record as it opens a file, however large that turns out.
bool lists_compressed(std::string_view bytes) {
  constexpr std::size_t kHeader = 46;
  const auto field = [&](std::size_t offset) {
    std::uint16_t value = 0;
    bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
    return value;
  };
  while (bytes.size() >= kHeader && bytes.starts_with("PK\1\2")) {
    if (field(10) != 0) {
      return true;
    }
    bytes.remove_prefix(std::min(bytes.size(), kHeader + field(28) + field(30) + field(32)));
  }
  return false;
}

class MemoryAdapter : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit MemoryAdapter(std::string_view file) : file_(file) {}

  std::size_t size() const override { return file_.size(); }

  std::size_t read(std::uint64_t position, void* buffer, std::size_t count,
                   const char* /*what*/) const override {
    // Not every caller looks at the count, so what lies past the end reads as zeros.
    std::memset(buffer, 0, count);
    const std::string_view bytes = file_.substr(std::min(position, size()), count);
    return lists_compressed(bytes) ? 0 : bytes.copy(static_cast<char*>(buffer), count);
  }

 private:
  std::string_view file_;
};

std::shared_ptr<MemoryAdapter> open_zip(std::string_view file) {
  TORCH_CHECK(file.starts_with("PK\3\4"), "it is not a zip archive");
  // For the message alone: the method of the first record.
  TORCH_CHECK(file.size() < 10 || file[8] == 0, "it is compressed, so it was repacked");
  return std::make_shared<MemoryAdapter>(file);
}

std::uint32_t crc32(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) {
        table[byte] = (table[byte] >> 1) ^ (table[byte] % 2 * 0xEDB88320U);
      }
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc = (crc >> 8) ^ kTable[(crc ^ static_cast<std::uint8_t>(byte)) & 0xFFU];
  }
  return ~crc;
}

}  // namespace

TensorArchive::TensorArchive(std::string_view file)
    : file_(file), unread_(file.size()), reader_(open_zip(file)) {
  TORCH_CHECK(!reader_.hasRecord("byteorder") || record("byteorder") == "little",
              "it is not little-endian");
}

std::string_view TensorArchive::record(const std::string& name) {
  const std::size_t offset = reader_.getRecordOffset(name);
  const std::size_t size = reader_.getRecordSize(name);
  TORCH_CHECK(offset <= file_.size() && size <= file_.size() - offset, "record ", name,
              " runs past the end");
  TORCH_CHECK(size <= unread_, "its records overlap");
  unread_ -= size;
  const std::string_view bytes = file_.substr(offset, size);
  if (size > 0) {
    // Torch writes the CRC after the record but never checks it. It is 0 if it was switched off.
    const std::string_view trailer = file_.substr(offset + size, 8);
    TORCH_CHECK(trailer.size() == 8 && trailer.starts_with("PK\7\10"), "record ", name,
                " is damaged, or the archive was repacked");
    std::uint32_t expected = 0;
    std::memcpy(&expected, trailer.substr(4).data(), sizeof expected);
    TORCH_CHECK(expected == 0 || expected == crc32(bytes), "record ", name, " fails its checksum");
  }
  return bytes;
}

}  // namespace torchqrnn::detail
