#pragma once

#include <filesystem>
#include <string>

/// Reads UTF-8, or UTF-16 with a byte-order mark. Each line that comes back ends in one '\n', has
/// no trailing space and is not empty. Throws a one-line error that names the file.
std::u32string read_text(const std::filesystem::path& path);

std::string to_utf8(const std::u32string& text);
