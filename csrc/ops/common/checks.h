// Argument checks that several operators and modules share. All of them work on symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace torchqrnn::ops {

using OptionalTensor = std::optional<at::Tensor>;

/// C++ callers leave an argument out with an undefined tensor, Python callers with None.
inline bool is_given(const OptionalTensor& tensor) {
  return tensor.has_value() && tensor->defined();
}

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline OptionalTensor cast_if_given(const OptionalTensor& tensor, at::ScalarType dtype) {
  return is_given(tensor) ? OptionalTensor(tensor->to(dtype)) : std::nullopt;
}

/// Torch prints float32 as "Float", which is not what anyone typed.
std::string dtype_name(at::ScalarType dtype);

/// Whether autocast would run a product of this tensor in half precision.
bool is_autocast(const at::Tensor& tensor);

/// The dtype in which a product of this tensor runs.
at::ScalarType product_type(const at::Tensor& tensor);

/// The dtype in which a part of a state is returned: the input's, but float32 under autocast, or if
/// that part was given in float32.
at::ScalarType state_type(const at::Tensor& input, const OptionalTensor& given);

void check_positive(const char* name, std::int64_t value);
void check_probability(const char* name, double value);
void check_floating(const char* name, at::ScalarType dtype);
void check_floating(const char* name, const at::Tensor& tensor);
void check_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape);
void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType dtype);
void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& input);

/// Shape, dtype and device at once.
void check_tensor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  at::ScalarType dtype, const at::Tensor& input);

/// The same in any floating dtype, for a tensor that is cast. It may be undefined.
void check_operand(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                   const at::Tensor& input);

/// Floating, with time, batch and features.
void check_sequence(const char* name, const at::Tensor& tensor);
void check_sequence(const char* name, const at::Tensor& tensor, const c10::SymInt& features);

/// An input against the weight that it will meet.
void check_matches_weight(const char* name, const at::Tensor& input, const at::Tensor& weight);

/// A state has the input's device and dtype. Float32 also goes with a half input, and under
/// autocast they mix freely.
void check_state(const char* name, const at::Tensor& state, c10::SymIntArrayRef shape,
                 const at::Tensor& input);

/// One layer's cell, (B, H) or (1, B, H).
void check_cell(const char* name, const OptionalTensor& cell, const c10::SymInt& batch,
                const c10::SymInt& units, const at::Tensor& input);

}  // namespace torchqrnn::ops
