#pragma once

#include <string_view>

namespace torchqrnn::detail {

/// The entry by which a checkpoint of QuasiLSTM (one zero) or QuasiGRU (two) differs from others of
/// the same shapes. Python's modules store their extra state under this name.
inline constexpr std::string_view kKindMarker = "_extra_state";

}  // namespace torchqrnn::detail
