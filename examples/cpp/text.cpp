#include "text.h"

#include <iconv.h>

#include <fstream>
#include <optional>
#include <stdexcept>

namespace {

std::optional<std::string> convert(std::string bytes, const char* from, const char* to) {
  std::string result(4 * bytes.size(), '\0');
  char* source = bytes.data();
  char* target = result.data();
  std::size_t source_left = bytes.size();
  std::size_t target_left = result.size();
  iconv_t converter = iconv_open(to, from);
  iconv(converter, &source, &source_left, &target, &target_left);
  iconv_close(converter);
  result.resize(result.size() - target_left);
  return source_left == 0 ? std::optional(result) : std::nullopt;
}

std::u32string without_empty_lines(const std::u32string& text) {
  constexpr char32_t kByteOrderMark = 0xFEFF;
  std::u32string clean;
  for (const char32_t character : text + U'\n') {
    if (character == U'\n' || character == U'\r') {
      clean.erase(clean.find_last_not_of(U" \t") + 1);
      if (!clean.empty() && clean.back() != U'\n') {
        clean += U'\n';
      }
    } else if (character != kByteOrderMark) {
      clean += character;
    }
  }
  return clean;
}

}  // namespace

std::u32string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) {
    throw std::runtime_error("cannot read " + path.string());
  }
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const bool wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const std::optional<std::string> decoded = convert(bytes, wide ? "UTF-16" : "UTF-8", "UTF-32LE");
  std::u32string text(decoded ? decoded->size() / 4 : 0, U'\0');
  if (decoded) {
    decoded->copy(reinterpret_cast<char*>(text.data()), decoded->size());
  }
  if (!decoded || text.find(U'\0') != std::u32string::npos) {
    throw std::runtime_error(path.string() + " is not UTF-8 text");
  }
  text = without_empty_lines(text);
  if (text.empty()) {
    throw std::runtime_error(path.string() + " is empty");
  }
  return text;
}

std::string to_utf8(const std::u32string& text) {
  const std::string bytes(reinterpret_cast<const char*>(text.data()), 4 * text.size());
  return convert(bytes, "UTF-32LE", "UTF-8").value_or("");
}
