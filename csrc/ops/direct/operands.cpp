#include "ops/direct/operands.h"

#include <ATen/ops/empty.h>

namespace torchqrnn::ops::direct {
namespace {

/// Collects the copies, so that they are one launch.
class Stager {
 public:
  Stager(const Level& level, const Backend& backend)
      : dtype_(level.dtype), alignment_(level.path == Path::Step ? 1 : backend.alignment) {}

  std::int64_t padded(std::int64_t count) const {
    const auto step = std::max<std::int64_t>(alignment_ / static_cast<std::int64_t>(c10::elementSize(dtype_)), 1);
    return kernels::ceil_div(count, step) * step;
  }

  bool fits(const at::Tensor& tensor, std::int64_t elements) const {
    return tensor.scalar_type() == dtype_ && tensor.numel() == elements && tensor.is_contiguous() &&
           reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % alignment_ == 0;
  }

  at::Tensor room(at::IntArrayRef sizes, const at::Tensor& like) const {
    return at::empty(sizes, like.options().dtype(dtype_));
  }

  /// For an input or a history.
  at::Tensor steps(const at::Tensor& source, std::int64_t features) {
    if (!source.defined() || fits(source, source.size(0) * source.size(1) * features)) {
      return source;
    }
    return copies.emplace_back(Copy{source, room({source.size(0), source.size(1), features}, source)}).target;
  }

  c10::SmallVector<Copy, 7> copies;

 private:
  at::ScalarType dtype_;
  std::int64_t alignment_;
};

/// A matrix as (rows, taps, features).
at::Tensor by_taps(const at::Tensor& matrix, std::int64_t window) {
  const std::int64_t features = matrix.size(1) / window;
  return matrix.as_strided({matrix.size(0), window, features},
                           {matrix.stride(0), features * matrix.stride(1), matrix.stride(1)});
}

at::Tensor as_one_row(const at::Tensor& vector, std::int64_t first, std::int64_t count) {
  return vector.as_strided({1, 1, count}, {0, 0, vector.stride(0)}, vector.storage_offset() + first * vector.stride(0));
}

}  // namespace

Operands::Operands(const Level& own, const at::Tensor& source, bool joins)
    : level(own),
      backend(*backend_of(source)),
      features(Stager(own, backend).padded(own.features())),
      gate_rows(Stager(own, backend).padded(own.gate_rows())),
      group_size(joins && own.window() == 1 && backend.alignment > 1 ? own.directions() : 1) {
  Stager stager(level, backend);
  input = stager.steps(source, features);
  const std::int64_t depth = level.window() * features;
  for (int direction = 0; direction < level.directions(); ++direction) {
    const Layer& layer = level.layers[direction];
    histories[direction] = stager.steps(level.histories[direction], features);

    at::Tensor& weight = weights[group_of(direction)];
    if (group_size == 1 && stager.fits(layer.weight, gate_rows * depth)) {
      weight = layer.weight;
    } else {
      weight = weight.defined() ? weight : stager.room({group_size * gate_rows, depth}, source);
      stager.copies.push_back({by_taps(layer.weight, level.window()),
                               by_taps(part(weight, 0, first_gate(direction), gate_rows), level.window())});
    }

    at::Tensor& bias = biases[group_of(direction)];
    if (level.has_bias() && group_size == 1 && stager.fits(*layer.bias, gate_rows)) {
      bias = *layer.bias;
    } else if (level.has_bias()) {
      bias = bias.defined() ? bias : stager.room({group_size * gate_rows}, source);
      stager.copies.push_back({as_one_row(*layer.bias, 0, level.gate_rows()), as_one_row(bias, first_gate(direction), gate_rows)});
    }
  }
  if (!stager.copies.empty()) {
    backend.copy(stager.copies);
  }
}

}  // namespace torchqrnn::ops::direct
